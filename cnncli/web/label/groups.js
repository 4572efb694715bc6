// The start: groups of similar pictures, each named with a few keys.

import { button, counted, el, emptyState, fill, heading, icon, picture } from "./dom.js";
import { get } from "./server.js";
import { announce, classNames, colourOf, ensureClass, save, show, state, toast } from "./state.js";
import { goTo } from "./views.js";
import { Zoom } from "./zoom.js";

const GROUPS = 12;
const SHOWN = 6;
const ENOUGH_FEATURES = 120; // groups made from fewer images are too mixed

export class Groups {
  tab = "groups";
  #groups = [];
  #current = 0;
  #isWaiting = false;

  constructor() {
    this.body = el("div.stage.scrolls");
    const hint =
      "Type what each group shows, and press Enter. Click a picture that does not belong. Enter alone passes over a mixed group.";
    this.node = el(
      "section.view",
      {},
      heading("Name what you see", hint),
      this.body,
      el(
        "footer.actions",
        {},
        button("Other groups", () => this.open()),
        button("Go on to labelling", () => goTo("label"), { kind: "primary.last" }),
      ),
    );
  }

  async open() {
    const { images, ready, unreadable, failure } = state.status;
    this.#groups = [];
    this.#isWaiting = ready < Math.min(ENOUGH_FEATURES, images - unreadable) && !failure;
    if (this.#isWaiting) return this.#showWait(ready, images);
    try {
      const found = await get("groups", { count: GROUPS, size: SHOWN });
      this.#groups = found.map((cards, index) => this.#newGroup(cards, index));
      const none = emptyState(
        "No groups to name",
        failure ? "Grouping needs the model's features." : "No unlabelled images are left to group.",
      );
      fill(
        this.body,
        found.length
          ? el(
              "div.groups",
              {},
              this.#groups.map((group) => group.node),
            )
          : none,
      );
      this.#groups[0]?.input.focus();
    } catch (error) {
      fill(
        this.body,
        emptyState(
          "The groups could not be loaded",
          error.message,
          button("Try again", () => this.open()),
        ),
      );
    }
  }

  onStatus() {
    if (this.#isWaiting) this.open();
    for (const group of this.#groups) this.#draw(group);
  }

  giveClass(name) {
    const group = this.#groups[this.#current];
    if (!group) return;
    group.input.value = state.status.multi_label && group.input.value ? `${group.input.value}; ${name}` : name;
    state.status.multi_label ? group.input.focus() : this.#submit(group);
  }

  #showWait(ready, images) {
    fill(
      this.body,
      el(
        "div.empty",
        {},
        el("div.spinner"),
        el("h2", {}, "Looking at your images"),
        el(
          "p",
          {},
          ready
            ? `${ready} done. Groups show after the first ${Math.min(ENOUGH_FEATURES, images)}.`
            : "Loading the model. The first time, it is downloaded.",
        ),
        button("Label some meanwhile", () => goTo("label")),
      ),
    );
  }

  #newGroup(cards, index) {
    const group = { cards, index, leftOut: new Set(), labels: null };
    const label = `Name of group ${index + 1}`;
    group.input = el("input", {
      type: "text",
      autocomplete: "off",
      autocapitalize: "off",
      spellcheck: "false",
      enterkeyhint: "next",
      "aria-label": label,
      oninput: complete,
      onfocus: () => ((this.#current = index), group.node.scrollIntoView({ block: "nearest" })),
    });
    group.mark = el("span.row.small.muted");
    group.pictures = cards.map((card) =>
      el(
        "button.frame",
        {
          type: "button",
          title: card.name,
          "aria-label": `Leave out ${card.name}`,
          onclick: () => {
            if (group.labels) return toast("This group is saved. Undo it to leave a picture out.");
            if (!group.leftOut.delete(card)) group.leftOut.add(card);
            this.#draw(group);
            group.input.focus();
          },
        },
        picture(card.id, 240),
        icon("cross"),
      ),
    );
    const zoom = (card) =>
      button(icon("zoom"), () => new Zoom().show(card), {
        kind: "magnifier",
        tabindex: -1,
        "aria-label": `Zoom in on ${card.name}`,
      });
    group.node = el(
      "form.group",
      { "aria-label": `Group ${index + 1}`, onsubmit: (event) => (event.preventDefault(), this.#submit(group)) },
      el(
        "div.pictures",
        {},
        cards.map((card, place) => el("div", {}, group.pictures[place], zoom(card))),
      ),
      el("div.row", {}, group.input, group.mark),
    );
    this.#draw(group);
    return group;
  }

  #draw(group) {
    const kept = group.cards.filter((card) => !group.leftOut.has(card));
    group.cards.forEach((card, place) => group.pictures[place].setAttribute("aria-pressed", group.leftOut.has(card)));
    group.input.placeholder = state.status.multi_label ? "Classes, as in sea; sunset" : "What is this?";
    group.node.classList.toggle("named", Boolean(group.labels));
    if (group.labels) group.node.style.setProperty("--colour", colourOf(group.labels[0]));
    fill(
      group.mark,
      group.labels && icon("check"),
      counted(
        kept.reduce((sum, card) => sum + 1 + card.related.length, 0),
        "image",
      ),
    );
  }

  async #submit(group) {
    const typed = (state.status.multi_label ? group.input.value.split(";") : [group.input.value])
      .map((name) => name.trim())
      .filter(Boolean);
    const following = this.#groups[group.index + 1];
    following?.input.select(); // at once, so that a quick typist's next letters land there
    following?.input.focus();
    if (typed.length) {
      const labels = [];
      for (const name of typed) labels.push(await ensureClass(name));
      if (labels.includes(null)) return group.input.focus();
      const was = group.labels;
      const answers = group.cards
        .filter((card) => !group.leftOut.has(card))
        .map(({ id, related }) => ({ id, labels, was, related }));
      const restore = () => {
        group.labels = was;
        show(this, { reload: !this.#groups.includes(group) });
        this.#draw(group);
        group.input.focus();
        group.input.select();
      };
      if (!(await save("answers", { answers }, restore))) return;
      group.labels = labels;
      group.input.value = labels.join("; ");
      this.#draw(group);
      announce(`${counted(answers.length, "image")} labelled ${group.input.value}.`);
    }
    if (!following && state.view === this) goTo("label");
  }
}

/** Complete a class's name from its first letters. The added part is selected, so typing on replaces it. */
function complete({ target, inputType, isComposing }) {
  const { value, selectionStart } = target;
  const typed = value.split(";").at(-1).trimStart();
  if (
    inputType !== "insertText" ||
    isComposing ||
    !typed ||
    selectionStart < value.length ||
    classNames().includes(typed)
  )
    return;
  const match = /\D/.test(typed) && classNames().find((name) => name.startsWith(typed)); // 1 is not short for 10
  if (!match) return;
  target.value += match.slice(typed.length);
  target.setSelectionRange(value.length, target.value.length);
}
