// The small parts that the page is made of.

import { el } from "../shared/dom.js";

export { byId, el, fill } from "../shared/dom.js";

const ICONS = {
  check: "M4 12.5l5 5L20 6.5",
  cross: "M6 6l12 12M18 6L6 18",
  more: "M5 12h.1M12 12h.1M19 12h.1",
  shots: "M8 8h12v12H8zM4 16V4h12",
  zoom: "M11 4a7 7 0 100 14 7 7 0 000-14zM21 21l-5-5",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  path.setAttribute("d", ICONS[name]);
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  svg.classList.add("icon", name);
  svg.append(path);
  return svg;
}

export const keyCap = (key) => el("kbd", { "aria-hidden": true }, key);

/** A button, which shows its key if it has one. */
export function button(text, onclick, { key, kind, ...attributes } = {}) {
  const shortcut = key ? { "aria-keyshortcuts": key } : {};
  return el(
    kind ? `button.${kind}` : "button",
    { type: "button", onclick, ...shortcut, ...attributes },
    text,
    key && keyCap(key),
  );
}

export const heading = (title, hint, ...extras) =>
  el("header.heading", {}, el("div", {}, el("h1.clipped", {}, title), el("p.muted", {}, hint)), ...extras);

export const emptyState = (title, text, ...buttons) =>
  el("div.empty", {}, el("h2", {}, title), el("p", {}, text), el("div.row", {}, ...buttons));

export const loading = (text) => el("div.empty", {}, el("div.spinner"), el("p", {}, text));

export const number = (count) => count.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : noun.endsWith("s") ? "es" : "s"}`;
export const percent = (share) => `${Math.round(share * 100)}%`;

/** An image by its id. Its `settled` promise resolves once it shows, or has failed to. */
export function picture(id, side = 320, alt = "") {
  const image = el("img", {
    src: `images/${id}?side=${devicePixelRatio > 1.3 ? side * 1.5 : side}`,
    alt,
    draggable: "false",
  });
  image.settled = new Promise((resolve) => {
    image.onload = resolve;
    image.onerror = () => resolve(image.replaceWith(el("span.unreadable.small.muted", {}, "Cannot be read")));
  });
  return image;
}
