// A screen of images to decide on. Every decision is saved at once; Enter decides the rest and brings the next screen.

import { button, counted, el, emptyState, fill, heading, loading } from "./dom.js";
import { Grid, stepSize } from "./grid.js";
import { post } from "./server.js";
import { announce, classNames, remember, save, show, state, toast } from "./state.js";
import { classesOf, isDecided, joined } from "./tile.js";
import { Zoom } from "./zoom.js";

const GLANCE_MS = 200; // a second Enter sooner than this is a slip, since nobody has seen the new screen

export class Board {
  #start = 0;
  #total = 0;
  #loads = 0;
  #isBusy = true;
  #isSeen = false;
  #zoom = null;

  /**
   * `mode` says what Enter does: "label" confirms suggestions, "review" keeps the labels, and "browse" turns the page.
   * `load(count, start)` resolves to a screen, `empty()` makes the message for one without cards, and `likeView(tile)`
   * the view behind "More like this". In "browse", `belongs(tile)` says whether a changed tile is still in the list.
   */
  constructor(options) {
    Object.assign(this, options);
    this.grid = new Grid({
      isReview: this.mode === "review",
      onZoom: () => this.#toggleZoom(),
      onDraw: () => this.#drawControls(),
    });
    this.hintText = el("span");
    this.note = el("span.muted.number.last.clipped");
    this.next = button("", () => this.#goOn(), { kind: "primary", "aria-keyshortcuts": "Enter" });
    this.actions = {
      y: [
        "Take suggestion",
        () =>
          this.#decide(
            this.grid.targets.filter((tile) => tile.suggestion),
            (tile) => tile.suggestion,
          ),
      ],
      s: ["Skip", () => this.#skip()],
      x: ["Not usable", () => this.#decide(this.grid.targets, () => null)],
      z: ["Zoom", () => this.#toggleZoom()],
      m: ["More like this", () => this.#moreLikeThis()],
    };
    const offered = { label: "sxzm", review: "ysxzm", browse: "xzm" }[this.mode];
    const buttons = [...offered].map((key) =>
      button(this.actions[key][0], () => this.#act(key), { key: key.toUpperCase() }),
    );
    this.bar = el("footer.actions", {}, buttons, this.note, this.next);
    const sizes = el(
      "div.row.sizes",
      {},
      button("−", () => this.#resize(-1), { "aria-label": "Smaller images", title: "Smaller images" }),
      button("+", () => this.#resize(1), { "aria-label": "Larger images", title: "Larger images" }),
    );
    this.node = el("section.view", {}, heading(this.title, this.hintText, this.extra, sizes), this.grid.node, this.bar);
    this.#drawControls();
  }

  async open() {
    const load = (this.#loads += 1);
    this.#setBusy(true);
    if (load === 1) this.grid.showInstead(loading("Loading…"));
    try {
      const { cards, total } = await this.load(this.grid.capacity, this.#start);
      if (load !== this.#loads || state.view !== this) return;
      this.#total = total;
      if (!cards.length) return this.grid.showInstead(this.empty());
      await this.#present(this.mode === "label" ? bySuggestion(cards) : cards);
    } catch (error) {
      this.grid.showInstead(
        emptyState(
          "This screen could not be loaded",
          error.message,
          button("Try again", () => this.open()),
        ),
      );
    }
  }

  onStatus(status) {
    const { tiles } = this.grid;
    const isUntouched = !tiles.some((tile) => tile.isAnswered || tile.isSkipped);
    const lacksSuggestions =
      this.mode === "label" && !this.#isBusy && status.can_suggest && tiles.every((tile) => !tile.suggestion);
    const isWaiting = !tiles.length && this.grid.node.querySelector("h2");
    if (isWaiting || (lacksSuggestions && isUntouched && !this.#zoom)) this.open();
  }

  /** Act on a key, and say whether it meant anything here. */
  onKey(key, event) {
    if (key === "Enter") event.repeat || this.#goOn();
    else if (key in this.actions) this.#act(key);
    else if (["+", "=", "-"].includes(key)) this.#resize(key === "-" ? -1 : 1);
    else return !(this.#zoom && key === "Escape") && this.grid.onKey(key, event);
    return true;
  }

  /** How many images `giveClass` would label. */
  get targetCount() {
    return this.grid.targets.length;
  }

  giveClass(name) {
    const targets = this.grid.targets;
    if (!state.status.multi_label) return this.#decide(targets, () => [name]);
    const isOn = targets.every((tile) => classesOf(tile)?.includes(name));
    const toggled = (tile) =>
      classNames().filter((other) => (other === name ? !isOn : classesOf(tile)?.includes(other)));
    this.#decide(targets, toggled, { stays: true });
  }

  #act(key) {
    if (!this.#isBusy) this.actions[key][1]();
  }

  async #present(tiles, cursor = 0) {
    const load = (this.#loads += 1);
    this.#setBusy(false);
    this.#isSeen = false;
    announce(`${counted(tiles.length, "image")}.`);
    await Promise.all([this.grid.show(tiles, cursor), new Promise((resolve) => setTimeout(resolve, GLANCE_MS))]);
    this.#isSeen = load === this.#loads;
    this.#drawControls();
  }

  #setBusy(isBusy) {
    this.#isBusy = isBusy;
    this.grid.list.setAttribute("aria-busy", isBusy);
    this.#drawControls();
  }

  /** A function that brings this screen back as it is now. */
  #snapshot() {
    const [tiles, cursor, start] = [structuredClone(this.grid.tiles), this.grid.cursor, this.#start];
    return () => {
      show(this, { reload: false });
      this.#start = start;
      this.#present(tiles, cursor);
    };
  }

  /** Save the classes that `choose` gives each tile, where null is "not usable". */
  async #decide(tiles, choose, { stays = false } = {}) {
    if (this.#isBusy || !tiles.length) return null;
    const restore = this.#snapshot();
    const answers = tiles.map((tile) => ({
      id: tile.id,
      labels: choose(tile),
      was: tile.labels,
      related: tile.related,
    }));
    tiles.forEach((tile, index) => {
      const { labels } = answers[index];
      Object.assign(tile, { labels, origin: labels ? "chosen" : "unusable", isAnswered: true, isSkipped: false });
    });
    announce(
      tiles.length > 1
        ? `${counted(tiles.length, "image")} labelled.`
        : tiles[0].labels
          ? joined(tiles[0].labels)
          : "Not usable",
    );
    stays ? this.grid.draw() : this.#advance(tiles);
    const saved = await save("answers", { answers, is_review: this.mode !== "label" }, restore);
    if (saved?.overruled.length && !this.#isBusy) this.open();
    return saved;
  }

  #skip() {
    const tiles = this.grid.targets.filter((tile) => (this.mode === "review" ? !tile.isAnswered : !isDecided(tile)));
    if (!tiles.length) return;
    const [restore, ids] = [this.#snapshot(), idsOf(tiles)];
    for (const tile of tiles) tile.isSkipped = true;
    this.#advance(tiles);
    post("skip", { ids }).then(() => remember(() => post("bring-back", { ids }), restore), restore);
  }

  #advance(tiles) {
    const last = Math.max(...tiles.map((tile) => this.grid.tiles.indexOf(tile)));
    this.grid.moveTo(Math.min(last + 1, this.grid.tiles.length - 1));
  }

  /** The tiles that Enter would save. */
  get #pending() {
    const isPending = {
      label: (tile) => !isDecided(tile) && classesOf(tile),
      review: (tile) => !tile.isAnswered && !tile.isSkipped,
    };
    return this.mode === "browse" ? [] : this.grid.tiles.filter(isPending[this.mode]);
  }

  async #goOn() {
    if (this.#isBusy || !this.#isSeen) return;
    if (this.#zoom) return this.#zoom.close();
    const { tiles } = this.grid;
    const saving = this.#pending.length ? this.#decide(this.#pending, classesOf, { stays: true }) : true;
    this.#setBusy(true);
    if (!(await saving)) return;
    if (this.mode === "browse") {
      this.#start = this.#start + tiles.length < this.#total ? this.#start + tiles.filter(this.belongs).length : 0;
    } else if (tiles.some((tile) => !isDecided(tile))) {
      post("skip", { ids: idsOf(tiles.filter((tile) => !isDecided(tile))) }).catch(() => {}); // or the same ones come again
    }
    this.open();
  }

  #moreLikeThis() {
    if (!state.status.unlabelled) return toast("Every image has a label already.");
    this.#zoom?.close();
    show(this.likeView(this.grid.tiles[this.grid.cursor]));
  }

  #resize(step) {
    if (stepSize(step)) this.open();
  }

  #toggleZoom() {
    if (this.#zoom) return this.#zoom.close();
    this.#zoom = new Zoom(() => {
      this.#zoom = null;
      this.grid.draw();
    });
    this.#drawControls();
  }

  #drawControls() {
    const { tiles, cursor, selected, list } = this.grid;
    const [count, isLast] = [this.#pending.length, this.#start + tiles.length >= this.#total];
    const texts = { label: `Confirm ${counted(count, "suggestion")}`, review: `Keep ${counted(count, "label")}` };
    const text = count ? texts[this.mode] : this.mode === "browse" && isLast ? "Back to the first" : "Next screen";
    fill(this.next, text, el("kbd", { "aria-hidden": true }, "Enter"));
    this.next.setAttribute("aria-disabled", this.#isBusy || !this.#isSeen);
    fill(this.hintText, this.hint(tiles));
    fill(
      this.note,
      selected.size ? `${selected.size} selected` : this.position?.(this.#start, tiles.length, this.#total),
    );
    this.bar.classList.toggle("idle", !tiles.length);
    if (!tiles.length) return this.#zoom?.close();
    this.#zoom?.show(tiles[cursor], list.children[cursor].querySelector(".caption-bar"), () => {
      tiles[cursor].related = [];
      this.grid.draw();
    });
  }
}

const idsOf = (tiles) => tiles.flatMap((tile) => [tile.id, ...tile.related]);

/** Like beside like, the surest first, so that the odd one out catches the eye. */
function bySuggestion(cards) {
  const rank = (card) =>
    (classesOf(card) ?? []).map((name) => String(classNames().indexOf(name)).padStart(4, "0")).join() || "~";
  return cards.toSorted((a, b) => (rank(a) < rank(b) ? -1 : rank(a) > rank(b) ? 1 : b.confidence - a.confidence));
}
