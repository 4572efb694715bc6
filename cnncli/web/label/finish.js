// The end: let the model label what it is sure of, and train.

import { button, counted, el, emptyState, fill, heading, loading, number, percent } from "./dom.js";
import { get } from "./server.js";
import { refreshStatus, save, state, toast } from "./state.js";
import { drawTile, newTile } from "./tile.js";
import { goTo } from "./views.js";
import { Zoom } from "./zoom.js";

const CONFIDENCES = [0.8, 0.9, 0.95, 0.99];
const SHOWN = 12;

export class Finish {
  tab = "finish";
  #confidence = 0.95;

  constructor() {
    this.body = el("div.stage.scrolls", {}, loading("Loading…"));
    this.node = el(
      "section.view",
      {},
      heading("Finish", "Your labels are saved already. You can come back and go on at any time."),
      this.body,
    );
  }

  async open() {
    try {
      const [about, screen] = await Promise.all([
        get("about"),
        get("confident", { confidence: this.#confidence, count: SHOWN }),
      ]);
      const hadFocus = this.body.contains(document.activeElement);
      fill(this.body, el("div.steps", {}, this.#rest(screen), train(about)));
      if (hadFocus) this.body.querySelector("[aria-pressed=true], button")?.focus();
    } catch (error) {
      fill(
        this.body,
        emptyState(
          "This could not be loaded",
          error.message,
          button("Try again", () => this.open()),
        ),
      );
    }
  }

  onStatus() {
    this.open();
  }

  #rest({ cards, total }) {
    const { unlabelled, by_model, can_suggest } = state.status;
    const withdraw =
      by_model > 0 && button(`Take back the model's ${counted(by_model, "label")}`, () => this.#change("withdraw"));
    const labelMore = button("Go on labelling", () => goTo("label"));
    if (!unlabelled || !can_suggest) {
      const text = unlabelled
        ? "The model needs examples of your classes before it can help."
        : "Every image has a label.";
      return step(
        1,
        "Label the rest",
        el("p.muted", {}, text),
        el("div.row", {}, unlabelled > 0 && labelMore, withdraw),
      );
    }
    const level = (confidence) =>
      button(percent(confidence), () => ((this.#confidence = confidence), this.open()), {
        "aria-pressed": confidence === this.#confidence,
      });
    return step(
      1,
      "Let the model label what it is sure of",
      el(
        "p.muted",
        {},
        "This is optional. The file marks these labels as the model's, and they never count in a score.",
      ),
      el(
        "div.row",
        {},
        el("div.segments", { role: "group", "aria-label": "Least confidence" }, CONFIDENCES.map(level)),
        el(
          "p",
          {},
          `It is this sure of ${total ? number(total) : "none"} of the ${counted(unlabelled, "image")} left.`,
          total > SHOWN && " These are the least certain:",
        ),
      ),
      total > 0 && el("div.samples", {}, cards.map(sample)),
      el(
        "div.row",
        {},
        total
          ? button(`Accept ${counted(total, "suggestion")}`, () => this.#change("accept"), { kind: "primary" })
          : labelMore,
        withdraw,
      ),
    );
  }

  async #change(route) {
    if (await save(route, { confidence: this.#confidence })) await refreshStatus();
  }
}

const step = (place, title, ...children) =>
  el("section.panel.step", {}, el("h2.row", {}, el("span.count", {}, `${place}`), title), ...children);

function sample(card) {
  const node = newTile(card, 240);
  drawTile(node, card, false);
  node.setAttribute("role", "img");
  node.onclick = () => new Zoom().show(card, node.querySelector(".caption-bar"));
  return node;
}

function train({ command }) {
  if (!command) return step(2, "Train", el("p.muted", {}, "Training needs labelled images of at least two classes."));
  const { by_people, by_model, disputed } = state.status;
  const code = el("code", {}, command);
  async function copy() {
    getSelection().selectAllChildren(code); // browsers have no clipboard for a page on plain HTTP from another machine
    await navigator.clipboard?.writeText(command).then(
      () => toast("Copied"),
      () => {},
    );
  }
  return step(
    2,
    "Train",
    el(
      "p.muted",
      {},
      `Run this where you started cnn label. It trains on your ${counted(by_people, "label")}${by_model ? ` and the model's ${number(by_model)}` : ""}.`,
    ),
    el("div.command", {}, code, button("Copy", copy)),
    disputed > 0 &&
      el(
        "div.row",
        {},
        el("p", {}, `The model disputes ${counted(disputed, "label")}.`),
        button("Review first", () => goTo("review")),
      ),
  );
}
