// What every part of the page shares: the server's status, the view on show, saving, and undo.

import { button, byId, counted, el, fill, icon } from "./dom.js";
import { get, post } from "./server.js";

export const CLASS_KEYS = [..."1234567890"];
export const state = { status: null, about: null, view: null };

const watchers = [];
const undoable = [];
const banners = new Map();
let unsaved = 0;
let toastTimer;

export const watchStatus = (watcher) => watchers.push(watcher);
export const classNames = () => state.status.classes.map((each) => each.name);

/** A class's colour. Steps of the golden angle keep neighbours apart, however many there are. */
export const colourOf = (name) => `oklch(0.7 0.15 ${(255 + 137.5 * classNames().indexOf(name)) % 360})`;

/** A view has a `node` and a `tab`, and may have `open`, `onKey`, `onStatus` and `giveClass`. */
export function show(view, { reload = true } = {}) {
  state.view = view;
  if (view.node.parentNode !== byId("view")) fill(byId("view"), view.node);
  for (const tab of byId("tabs").children) tab.setAttribute("aria-current", tab.dataset.view === view.tab && "step");
  if (reload) view.open();
}

export async function refreshStatus() {
  try {
    const status = await get("status");
    banner("status", null);
    if (JSON.stringify(status) === JSON.stringify(state.status)) return;
    state.status = status;
    for (const watcher of watchers) watcher(status);
    state.view?.onStatus?.(status);
  } catch (error) {
    banner("status", banners.get("save")?.text.endsWith(error.message) ? null : error.message, { isError: true });
  }
}

/**
 * Send a change, and resolve to the server's answer, or to null if it refused.
 * `restore` puts the page back as it was, and runs if the change fails or is undone.
 */
export async function save(route, body, restore = () => state.view.open()) {
  unsaved += 1;
  showSaved("Saving…");
  let answer = null;
  try {
    answer = (await post(route, body)) ?? {};
    banner("save", null);
    if (answer.step) remember(() => post("undo", { step: answer.step }), restore);
    if (answer.overruled?.length) {
      toast(`${counted(answer.overruled.length, "image")} got another label elsewhere meanwhile, which was kept.`);
    }
  } catch (error) {
    banner("save", `Not saved. ${error.message}`, {
      isError: true,
      action: button("Dismiss", () => banner("save", null)),
    });
    restore();
  }
  unsaved -= 1;
  if (!unsaved) {
    showSaved(!answer ? "Not saved" : answer.step ? `Saved to ${state.about.file}` : "", answer?.step);
    refreshStatus();
  }
  return answer;
}

/** Add a class if it is new, and resolve to its spelling, or to null if the name is refused. */
export async function ensureClass(name) {
  if (classNames().includes(name)) return name;
  try {
    const spelling = await post("classes/add", { name });
    await refreshStatus();
    return spelling;
  } catch (error) {
    toast(error.message);
    return null;
  }
}

export function remember(takeBack, restore) {
  undoable.push({ takeBack, restore });
  byId("undo").disabled = false;
}

export async function undo() {
  await refreshStatus(); // which waits for the saves in hand
  const step = undoable.pop();
  if (!step) return;
  try {
    await step.takeBack();
    await refreshStatus();
    step.restore();
    toast("Undone");
  } catch (error) {
    toast(error.message);
  }
  byId("undo").disabled = !undoable.length;
}

/** Show a notice above the page until it is called again with no text. */
export function banner(name, text, { isError = false, action = null } = {}) {
  if ((banners.get(name)?.text ?? null) === text) return;
  banners.get(name)?.node.remove();
  banners.delete(name);
  if (text === null) return;
  const node = el(isError ? "div.banner.error" : "div.banner", {}, el("p", {}, text), action);
  banners.set(name, { text, node });
  byId("banners").append(node);
}

export function toast(text) {
  fill(byId("toast"), el("p", {}, text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => fill(byId("toast")), 1500 + 50 * text.length);
}

/** Tell a screen reader what a sighted user sees happen. */
export const announce = (text) => fill(byId("spoken"), text);

const showSaved = (text, isSaved) => fill(byId("saved"), isSaved && icon("check"), text);

addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
