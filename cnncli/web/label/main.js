// Starting the page, switching between its views, and passing keys to them.

import { pickClass } from "./dialogs.js";
import { button, byId, counted, emptyState, fill, number } from "./dom.js";
import { Finish } from "./finish.js";
import { Groups } from "./groups.js";
import { get } from "./server.js";
import { allowSeveral, drawSidebar } from "./sidebar.js";
import { CLASS_KEYS, banner, classNames, refreshStatus, save, show, state, undo, watchStatus } from "./state.js";
import { labelView, reviewView } from "./views.js";

const POLL_MS = 1000;
const VIEWS = { groups: () => new Groups(), label: labelView, review: reviewView, finish: () => new Finish() };

function drawNotices({ disputed, failure, loss }) {
  fill(byId("disputed"), number(disputed)).hidden = !disputed;
  banner(
    "features",
    failure &&
      `${failure.split(/\.\s|\.$|\n/)[0]}. The terminal says more. You can still label, with fewer suggestions or none.`,
  );
  const text = loss && `An edit of ${state.about.file} removed ${counted(loss.labels, "label")}.`;
  const putBack = button("Put them back", () =>
    save("undo", { step: state.status.loss.step }).then(() => state.view.open()),
  );
  const dismiss = button("That was meant", () => save("allow-loss"), { kind: "quiet" });
  banner("loss", text, { action: [putBack, dismiss] });
}

/** With `labelsToo`, the class also goes to the images under the cursor. */
function addClass(labelsToo) {
  const { view } = state;
  const count = labelsToo ? view.targetCount : 0;
  pickClass(count ? `Label ${counted(count, "image")} as` : "Add a class", (name) => count && view.giveClass(name));
}

function onKey(event) {
  const { target, ctrlKey, metaKey, altKey } = event;
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const isTyping = target.matches("input[type=text]");
  if (!state.view || document.querySelector("dialog[open]:not(.zoom)")) return;
  if ((ctrlKey || metaKey) && key === "z" && !event.shiftKey && !(isTyping && target.value)) undo();
  else if (isTyping || ctrlKey || metaKey || altKey) return;
  else if (["Enter", " "].includes(key) && target.matches("button, input")) return;
  else if (key === "u") undo();
  else if (key === "?") byId("keys").showModal();
  else if (key === "n") addClass(true);
  else if (classFor(event) !== undefined) event.repeat || state.view.giveClass?.(classFor(event));
  else if (!state.view.onKey?.(key, event)) return;
  event.preventDefault();
}

/** By the key's place as well, since French keyboards need Shift for their digits. */
const classFor = ({ key, code }) => classNames()[CLASS_KEYS.indexOf(code.startsWith("Digit") ? code.at(-1) : key)];

async function poll() {
  if (!document.hidden) await refreshStatus();
  setTimeout(poll, POLL_MS);
}

async function start() {
  state.about = await get("about");
  state.status = await get("status");
  document.title = `${state.about.data} · cnn label`;
  fill(byId("data-name"), state.about.data);
  for (const watcher of [drawSidebar, drawNotices]) {
    watchStatus(watcher);
    watcher(state.status);
  }
  for (const tab of byId("tabs").children) tab.onclick = () => show(VIEWS[tab.dataset.view]());
  byId("undo").onclick = undo;
  byId("help").onclick = () => byId("keys").showModal();
  byId("add-class").onclick = () => addClass(false);
  byId("several").onchange = allowSeveral;
  addEventListener("keydown", onKey);

  const { by_people, unlabelled } = state.status;
  show(VIEWS[!by_people ? "groups" : unlabelled > by_people / 10 ? "label" : "review"]());
  setTimeout(poll, POLL_MS / 2);
}

start().catch((error) => {
  fill(
    byId("view"),
    emptyState(
      "The page could not start",
      error.message,
      button("Try again", () => location.reload()),
    ),
  );
});
