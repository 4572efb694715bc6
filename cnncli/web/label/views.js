// The boards: what each one loads, and what it says.

import { Board } from "./board.js";
import { button, byId, counted, el, emptyState, number, picture } from "./dom.js";
import { get, post } from "./server.js";
import { refreshStatus, show, state, toast } from "./state.js";

export const goTo = (tab) => byId("tabs").querySelector(`[data-view="${tab}"]`).click();

export async function skippedAgain() {
  await post("bring-back").catch((error) => toast(error.message));
  await refreshStatus();
  goTo("label");
}

const board = (options) => new Board({ likeView, empty: nothingLeft, ...options });
const back = () => button("Back to labelling", () => goTo("label"));
const howToLabel = () =>
  state.status.multi_label ? "Number keys add and remove classes" : "Correct the wrong ones with the number keys";

function nothingLeft() {
  const { skipped, unlabelled } = state.status;
  const finish = button("Finish", () => goTo("finish"), { kind: "primary" });
  if (skipped)
    return emptyState(
      "Only skipped images are left",
      `You skipped ${counted(skipped, "image")}.`,
      button("Bring them back", skippedAgain),
      finish,
    );
  if (unlabelled) return emptyState("Nothing to show yet", "The model has not looked at the other images.", back());
  return emptyState(
    "Every image has a label",
    "Review the doubtful ones, or go on to train.",
    button("Review", () => goTo("review")),
    finish,
  );
}

export const labelView = () =>
  board({
    tab: "label",
    mode: "label",
    title: "Most worth labelling",
    hint(tiles) {
      if (!tiles.length) return "The images that the model would learn most from.";
      if (tiles.some((tile) => tile.suggestion)) return `${howToLabel()}, then confirm the rest with Enter.`;
      return state.status.classes.length
        ? "Label these with the number keys. Suggestions follow once the model has examples."
        : "Press N to give the first image a class.";
    },
    load: (count) => get("next", { count }),
  });

export const randomView = () =>
  board({
    tab: "label",
    mode: "label",
    title: "Drawn at random",
    hint: () =>
      "These narrow the score's interval. Check each one, since a wrong suggestion that you confirm flatters it.",
    extra: back(),
    load: (count) => get("random", { count }),
  });

export const reviewView = () =>
  board({
    tab: "review",
    mode: "review",
    title: "Labels to look at again",
    hint: () => "Y takes the suggestion, and a number key gives another class. Enter keeps the rest.",
    position: (start, shown, total) => `${number(total)} to review`,
    load: (count) => get("disputed", { count }),
    empty() {
      const { ready, unreadable, images, by_people, failure } = state.status;
      if (!by_people) return emptyState("No labels yet", "Labels that the model disputes will show here.", back());
      if (ready + unreadable < images && !failure) {
        return emptyState(
          "Looking for wrong labels…",
          `None so far, in ${number(ready)} of ${counted(images, "image")}.`,
        );
      }
      return emptyState(
        "Nothing to review",
        "The model disputes no label that you have not looked at again.",
        button("Finish", () => goTo("finish")),
      );
    },
  });

const likeView = (tile) =>
  board({
    tab: "label",
    mode: "label",
    title: "More like this",
    hint: () => `${howToLabel()}. A selects them all.`,
    extra: el("div.row", {}, el("div.frame.sample", {}, picture(tile.id, 160, tile.name)), back()),
    load: (count) => get("like", { image_id: tile.id, count }),
  });

export const moreOfView = (name) =>
  board({
    tab: "label",
    mode: "label",
    title: `Most like ${name}`,
    hint: () => `${howToLabel()}. A selects them all.`,
    extra: back(),
    load: (count) => get("more", { name, count }),
  });

const LISTS = {
  people: ["Labelled", (tile) => tile.labels],
  model: ["Labelled by the model", (tile) => tile.origin === "model"],
  unusable: ["Not usable", (tile) => tile.origin === "unusable"],
};

export const labelledView = (kind, name = null) =>
  board({
    mode: "browse",
    title: name ?? LISTS[kind][0],
    hint: () => "A number key gives an image another class.",
    extra: back(),
    position: (start, shown, total) => `${number(start + 1)} to ${number(start + shown)} of ${number(total)}`,
    belongs: name === null ? LISTS[kind][1] : (tile) => tile.labels?.includes(name),
    load: (count, start) => get("labelled", { kind, count, start, ...(name !== null && { name }) }),
    empty: () => emptyState("No such images", "There are none here any more.", back()),
  });
