// A screenful of tiles that never scrolls, so that nothing is confirmed unseen; and the cursor and selection on it.

import { el, fill } from "./dom.js";
import { drawTile, newTile } from "./tile.js";

const GAP = 10;
const SIZES = [110, 135, 170, 220, 300];
const MOST_TILES = 120;

let size = Number(localStorage.getItem("tile-size") ?? 2);

/** Step to larger or smaller tiles, and say whether there was such a size. */
export function stepSize(step) {
  if (!SIZES[size + step]) return false;
  localStorage.setItem("tile-size", (size += step));
  return true;
}

export class Grid {
  tiles = [];
  cursor = 0;
  selected = new Set();
  #anchor = 0;
  #columns = 1;
  #width = 0;

  constructor({ isReview, onZoom, onDraw }) {
    Object.assign(this, { isReview, onZoom, onDraw, captionHeight: isReview ? 52 : 32 });
    this.list = el("div.grid", {
      role: "listbox",
      "aria-label": "Images",
      "aria-multiselectable": true,
      "aria-orientation": "horizontal",
    });
    this.node = el("div.stage", {}, this.list);
    new ResizeObserver(() => this.#arrange({ isNew: false })).observe(this.node);
  }

  /** How many tiles fit. */
  get capacity() {
    const across = Math.max(2, Math.round(this.node.clientWidth / (SIZES[size] + GAP)));
    const down = Math.max(1, Math.round(this.node.clientHeight / (0.8 * SIZES[size] + this.captionHeight + GAP)));
    return Math.min(MOST_TILES, across * down);
  }

  /** The tiles that a key acts on. */
  get targets() {
    return (this.selected.size ? [...this.selected] : [this.cursor]).map((index) => this.tiles[index]).filter(Boolean);
  }

  /** Show these tiles, and resolve once their pictures can be seen. */
  show(tiles, cursor = 0) {
    const old = new Map(this.tiles.map((tile, index) => [tile.id, this.list.children[index]]));
    const nodes = tiles.map((tile) => old.get(tile.id) ?? this.#newNode(tile));
    Object.assign(this, { tiles, cursor, selected: new Set() });
    this.#anchor = cursor;
    fill(this.node, fill(this.list, nodes));
    this.#arrange({ isNew: nodes.length !== old.size || !tiles.every((tile) => old.has(tile.id)) });
    this.draw();
    return Promise.all(nodes.map((node) => node.settled));
  }

  /** Show a message in place of the tiles. */
  showInstead(message) {
    this.show([]);
    fill(this.node, message);
  }

  draw() {
    this.tiles.forEach((tile, index) => {
      const node = this.list.children[index];
      drawTile(node, tile, this.isReview);
      node.setAttribute("aria-selected", this.selected.has(index));
      node.classList.toggle("cursor", index === this.cursor);
      node.tabIndex = index === this.cursor ? 0 : -1;
    });
    if (!document.querySelector("dialog[open]")) this.list.children[this.cursor]?.focus();
    this.onDraw();
  }

  /** Put the cursor on a tile. With `isRun`, select all from where it last rested. */
  moveTo(index, { isRun = false, keepsSelection = false } = {}) {
    if (!this.tiles[index]) return;
    this.cursor = index;
    if (isRun) {
      const [first, last] = [this.#anchor, index].sort((a, b) => a - b);
      this.selected = new Set([...this.tiles.keys()].slice(first, last + 1));
    } else {
      this.#anchor = index;
      if (!keepsSelection) this.selected.clear();
    }
    this.draw();
  }

  /** Act on a key that moves or selects, and say whether it was one. */
  onKey(key, { shiftKey }) {
    const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -this.#columns, ArrowDown: this.#columns };
    const ends = { Home: 0, End: this.tiles.length - 1 };
    if (key in steps || key in ends)
      this.moveTo(ends[key] ?? this.cursor + steps[key], { isRun: shiftKey, keepsSelection: true });
    else if (key === " ") this.#toggle(this.cursor);
    else if (key === "a" || key === "Escape") {
      this.selected = new Set(key === "a" ? this.tiles.keys() : []);
      this.draw();
    } else return false;
    return true;
  }

  #toggle(index) {
    if (!this.selected.delete(index)) this.selected.add(index);
    this.moveTo(index, { keepsSelection: true });
  }

  #newNode(tile) {
    const node = newTile(tile, SIZES[size] > 200 ? 480 : 320);
    let isTap = false;
    node.onpointerdown = ({ pointerType }) => (isTap = pointerType === "touch");
    node.onclick = ({ shiftKey, ctrlKey, metaKey }) => {
      const index = [...this.list.children].indexOf(node);
      if (ctrlKey || metaKey || isTap) this.#toggle(index);
      else this.moveTo(index, { isRun: shiftKey });
    };
    node.ondblclick = () => this.onZoom();
    return node;
  }

  /** Choose the number of columns that shows the pictures largest. A notice above them must not move them about. */
  #arrange({ isNew }) {
    const { clientWidth, clientHeight } = this.node;
    const cell = (columns) => {
      const rows = Math.ceil(this.tiles.length / columns);
      const width = Math.min((clientWidth + GAP) / columns - GAP, 1.6 * SIZES[size]);
      const height = Math.min((clientHeight + GAP) / rows - GAP - this.captionHeight, width);
      return { columns, width: Math.min(width, 1.5 * height), height, worth: Math.min(0.8 * width, height) };
    };
    const choices = isNew || clientWidth !== this.#width ? this.tiles.map((_, index) => index + 1) : [];
    const best = choices.map(cell).reduce((a, b) => (b.worth >= a.worth ? b : a), cell(choices[0] ?? this.#columns));
    this.#width = clientWidth;
    this.#columns = best.columns;
    this.list.style.gridTemplate = `none / repeat(${best.columns}, ${Math.floor(best.width)}px)`;
    this.list.style.gridAutoRows = `${Math.floor(best.height) + this.captionHeight}px`;
  }
}
