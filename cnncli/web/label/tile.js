// One image on the board. A tile is the server's card, and `isSkipped`.

import { dot } from "./dialogs.js";
import { el, fill, icon, percent, picture } from "./dom.js";
import { colourOf } from "./state.js";

const MOST_SHOTS = 5; // on a tile; zoom shows them all

/** Whether a person has had their say on it. */
export const isDecided = (tile) => tile.isSkipped || (tile.origin !== null && tile.origin !== "model");

/** The classes that it has, else those suggested, else null. */
export const classesOf = (tile) => (tile.origin === "unusable" ? null : (tile.labels ?? tile.suggestion));

export const joined = (names) => names.join(", ") || "none of them";

/** The suggestion, if it differs from a label that a person gave. */
export function objection(tile) {
  const { labels, suggestion } = tile;
  return labels && suggestion && isDecided(tile) && joined([...labels].sort()) !== joined([...suggestion].sort())
    ? suggestion
    : null;
}

export function newTile(tile, side) {
  const image = picture(tile.id, side);
  const shots = el(
    "div.strip",
    {},
    tile.related.slice(0, MOST_SHOTS).map((id) => picture(id, 96)),
  );
  const node = el(
    "div.tile",
    { role: "option", title: tile.name },
    el("div.frame", {}, image, shots),
    el("div.badges"),
    el("div.caption-bar"),
  );
  return Object.assign(node, { settled: image.settled });
}

export function drawTile(node, tile, isReview) {
  const names = tile.isSkipped ? null : classesOf(tile);
  const kind = tile.isSkipped
    ? "skipped"
    : tile.origin === "unusable"
      ? "unusable"
      : isDecided(tile)
        ? "labelled"
        : names
          ? "suggested"
          : "open";
  const doubt = isReview && !tile.isAnswered && !tile.isSkipped && dispute(tile);
  node.dataset.kind = doubt ? "disputed" : kind;
  node.style.setProperty("--colour", names?.length ? colourOf(names[0]) : "var(--muted)");
  node.querySelector(".strip").hidden = !tile.related.length;
  fill(
    node.querySelector(".badges"),
    tile.is_random && el("span.badge", { title: "Drawn at random, to score the model fairly" }, "random"),
    tile.related.length > 0 &&
      el("span.badge.last", { title: "Related shots, labelled together" }, icon("shots"), `${tile.related.length + 1}`),
  );
  fill(
    node.querySelector(".caption-bar"),
    el("div.row", {}, caption(tile, doubt ? "disputed" : kind)),
    isReview && el("div.doubt.small.row", {}, doubt),
  );
  const shots = tile.related.length ? `${tile.related.length + 1} related shots` : null;
  const spoken = [
    kind === "open" ? "not labelled" : kind,
    names && joined(names),
    doubt && node.querySelector(".doubt").textContent,
    shots,
    tile.name,
  ];
  node.setAttribute("aria-label", spoken.filter(Boolean).join(", "));
}

function caption(tile, kind) {
  if (kind === "skipped") return el("span.muted", {}, "Skipped");
  if (kind === "unusable") return [icon("cross"), el("span", {}, "Not usable")];
  if (kind === "open") return el("span.clipped.muted", {}, tile.name.split("/").at(-1));
  const names = classesOf(tile);
  const end =
    kind === "labelled" ? icon("check") : kind === "suggested" && tile.confidence !== null && chance(tile.confidence);
  return [el("span.dots", {}, names.map(dot)), el("span.clipped.names", { title: joined(names) }, joined(names)), end];
}

function dispute(tile) {
  if (tile.conflict) return [el("span.clipped", {}, `Related shot: ${joined(tile.conflict)}`)];
  return objection(tile) && [el("span.clipped", {}, `Looks like ${joined(tile.suggestion)} `), chance(tile.confidence)];
}

const chance = (share) =>
  el("span.number.small.last.chance", { "data-low": share < 0.7 }, percent(Math.min(share, 0.99)));
