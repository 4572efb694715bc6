// The classes with their counts, the expected accuracy, and how far the work has come.

import { dot, editClass } from "./dialogs.js";
import { button, byId, counted, el, fill, icon, number, percent } from "./dom.js";
import { colourOf, refreshStatus, save, show, state } from "./state.js";
import { labelledView, moreOfView, randomView, skippedAgain } from "./views.js";

export function drawSidebar(status) {
  const focused = document.activeElement.dataset.place;
  const most = Math.max(1, ...status.classes.map((each) => each.by_people));
  fill(
    byId("classes"),
    status.classes.map((each, index) => classRow(each, index, most)),
  );
  byId("no-classes").hidden = status.classes.length > 0;
  byId("several").checked = status.multi_label;
  fill(
    byId("score"),
    el("h2.caption", {}, status.multi_label ? "Expected share wholly right" : "Expected accuracy"),
    score(status),
  );
  fill(byId("progress"), progress(status));
  if (focused) document.querySelector(`[data-place="${focused}"]`)?.focus();
}

export async function allowSeveral({ target }) {
  await save("task", { multi_label: target.checked });
  await refreshStatus();
  target.checked = state.status.multi_label;
  state.view.open();
}

function classRow(counts, index, most) {
  const { name, by_people } = counts;
  const showImages = () => show(labelledView("people", name));
  const give = () => (state.view.giveClass ? state.view.giveClass(name) : showImages());
  const links = [
    ["Show its images", showImages],
    ["Find more", () => show(moreOfView(name))],
  ];
  return el(
    "li",
    { "--colour": colourOf(name), "--share": percent(by_people / most) },
    el(
      "button.quiet.class",
      {
        onclick: give,
        title: name,
        "data-place": `class-${index}`,
        "aria-label": `${name}, ${counted(by_people, "image")}`,
      },
      dot(name),
      el("span.class-name.clipped", {}, name),
      el("span.number.muted", {}, number(by_people)),
    ),
    button(icon("more"), () => editClass(counts, links), {
      kind: "quiet.class-menu",
      title: "Rename, merge, show or find more",
      "data-place": `menu-${index}`,
      "aria-label": `Options for ${name}`,
    }),
  );
}

function score({ estimate, until_estimate, can_suggest, unlabelled, by_model }) {
  const draw =
    can_suggest &&
    unlabelled + by_model > 0 &&
    button(estimate ? "Narrow it with random images" : "Label some now", () => show(randomView()), {
      kind: "quiet",
      "data-place": "draw",
    });
  if (!estimate) {
    const wait = can_suggest
      ? `It shows after ${counted(until_estimate, "more label")} on images drawn at random.`
      : "It shows once there are classes to tell apart.";
    return [el("p.figure.muted", { "aria-hidden": true }, "–"), el("p.small.muted", {}, wait), draw];
  }
  const {
    accuracy,
    interval: [low, high],
    images,
    is_random,
  } = estimate;
  return [
    el("p.figure.number", {}, percent(accuracy), el("span.muted", {}, ` ${percent(low)} to ${percent(high)}`)),
    el("div.interval", { "--low": percent(low), "--high": percent(high), "--at": percent(accuracy) }),
    el("p.small.muted", {}, `95% interval; ${number(images)} ${is_random ? "random images" : "held-out images"}.`),
    draw,
  ];
}

function progress({ images, ready, unreadable, unlabelled, by_people, by_model, unusable, skipped, failure }) {
  const line = (text, count, onclick) => {
    const cells = [el("span", {}, text), el("span.number", {}, number(count))];
    return (
      count > 0 && (onclick ? el("button.quiet.line", { onclick, "data-place": text }, cells) : el("p.line", {}, cells))
    );
  };
  const isLooking = ready + unreadable < images && !failure;
  return [
    line("Labelled", by_people, () => show(labelledView("people"))),
    line("Labelled by the model", by_model, () => show(labelledView("model"))),
    line("Not usable", unusable, () => show(labelledView("unusable"))),
    line("Skipped: bring back", skipped, skippedAgain),
    line("Unreadable", unreadable),
    line("Not labelled", unlabelled),
    isLooking &&
      el(
        "div.features",
        {},
        el(
          "p.line.muted",
          {},
          el("span", {}, "Features"),
          el("span.number", {}, ready ? `${number(ready)} of ${number(images)}` : "starting…"),
        ),
        el("progress", { max: images, value: ready, "aria-label": "Images with features" }),
      ),
  ];
}
