// One image at full size, with its related shots.

import { openDialog } from "./dialogs.js";
import { button, el, fill, picture } from "./dom.js";

export class Zoom {
  #shown = null;

  /** `onClose` runs however it closes. */
  constructor(onClose = () => {}) {
    this.title = el("h2.clipped");
    this.caption = el("div.caption-bar");
    this.frame = el("div.frame", { tabindex: -1, autofocus: true, onclick: (event) => this.#magnify(event) });
    this.shots = el("div.shots");
    const close = button("Close", () => this.close(), { key: "Esc", kind: "quiet" });
    this.dialog = openDialog(
      "zoom",
      "Zoom",
      el("div.dialog-head", {}, this.title, this.caption, close),
      this.frame,
      this.shots,
    );
    this.dialog.addEventListener("close", onClose);
  }

  close() {
    this.dialog.close();
  }

  /** Show a card. `caption` is an element to copy, and `onPart` takes a related shot's id off the card. */
  show(card, caption = null, onPart = null) {
    fill(this.title, card.name);
    fill(this.caption, caption && [...caption.cloneNode(true).children]);
    if (this.#shown !== card.id) this.#enlarge((this.#shown = card.id), card.name);
    const shot = (id, index) =>
      button(picture(id, 160), () => this.#enlarge(id, card.name), { "aria-label": `Shot ${index + 1}` });
    fill(
      this.shots,
      card.related.length > 0 && [
        el("div.row", {}, [card.id, ...card.related].slice(0, 40).map(shot)),
        el("p.small.muted", {}, `These ${card.related.length + 1} related shots get the same label.`),
        onPart && card.origin === null && button("Label only the first", onPart),
      ],
    );
  }

  #enlarge(id, name) {
    this.frame.classList.remove("magnified");
    fill(this.frame, picture(id, 1360, name));
  }

  #magnify({ clientX, clientY }) {
    const box = this.frame.getBoundingClientRect();
    if (this.frame.classList.toggle("magnified"))
      this.frame.style.setProperty("--at", `${clientX - box.left}px ${clientY - box.top}px`);
  }
}
