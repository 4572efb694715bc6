// Dialogs: choosing a class by name, and changing one.

import { button, counted, el, fill, keyCap } from "./dom.js";
import { CLASS_KEYS, classNames, colourOf, ensureClass, refreshStatus, save, state, toast } from "./state.js";

const MOST_CHOICES = 8;

/** Show a modal dialog, which is thrown away when it closes. */
export function openDialog(selector, label, ...children) {
  const dialog = el(`dialog.${selector}`, { "aria-label": label, onclose: () => dialog.remove() }, ...children);
  dialog.addEventListener("pointerdown", ({ clientX: x, clientY: y }) => {
    const box = dialog.getBoundingClientRect();
    if (x < box.left || x > box.right || y < box.top || y > box.bottom) dialog.close();
  });
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** A class's colour with its number key, so that the keys are learnt without a look at the sidebar. */
export const dot = (name) =>
  el("span.dot", { "--colour": colourOf(name), "aria-hidden": true }, CLASS_KEYS[classNames().indexOf(name)]);

/** Ask for a class, old or new, and pass its name to `use`. */
export function pickClass(title, use) {
  let choices = [];
  let active = 0;
  const list = el("ul", { id: "choices", role: "listbox", "aria-label": "Classes" });
  const input = el("input", {
    type: "text",
    placeholder: "Name of the class",
    autocomplete: "off",
    autocapitalize: "off",
    role: "combobox",
    "aria-label": "Name of the class",
    "aria-controls": "choices",
    "aria-expanded": true,
    oninput: search,
    onkeydown: onKey,
  });
  const dialog = openDialog("picker", title, el("h2", {}, title), input, list);
  search();

  function search() {
    const typed = input.value.trim();
    const place = (name) => (name === typed ? -0.5 : name.toLowerCase().indexOf(typed.toLowerCase()));
    choices = classNames()
      .filter((name) => place(name) !== -1)
      .sort((a, b) => place(a) - place(b))
      .slice(0, MOST_CHOICES);
    if (typed && !choices.includes(typed)) choices.push(typed);
    active = 0;
    draw();
  }

  function draw() {
    fill(
      list,
      choices.map((name, index) =>
        el(
          "li",
          { id: `choice-${index}`, role: "option", "aria-selected": index === active, onclick: () => choose(name) },
          classNames().includes(name)
            ? [dot(name), el("span.clipped", {}, name)]
            : el("span.clipped", {}, `Add “${name}”`),
          index === active && keyCap("Enter"),
        ),
      ),
    );
    input.setAttribute("aria-activedescendant", `choice-${active}`);
  }

  function onKey(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!choices.length || event.isComposing || (!step && event.key !== "Enter")) return;
    event.preventDefault();
    event.stopPropagation();
    if (!step) return choose(choices[active]);
    active = (active + step + choices.length) % choices.length;
    draw();
  }

  async function choose(typed) {
    dialog.close();
    const name = await ensureClass(typed);
    if (name) use(name);
  }
}

/** Rename, merge or remove a class. `links` are pairs of a text and what a click on it does. */
export function editClass({ name, by_people, by_model }, links) {
  const count = by_people + by_model;
  const input = el("input", {
    type: "text",
    value: name,
    list: "other-classes",
    autocomplete: "off",
    oninput: relabel,
    id: "new-name",
  });
  const submit = el("button.primary", { disabled: true }, "Rename");
  const others = classNames().filter((other) => other !== name);
  const leave = (action) => () => (dialog.close(), action());
  const dialog = openDialog(
    "edit-class",
    `The class ${name}`,
    el(
      "div.dialog-head",
      {},
      el("h2.row", {}, dot(name), el("span.clipped", {}, name)),
      el("span.muted", {}, counted(count, "image")),
    ),
    el(
      "form",
      { onsubmit: rename },
      el("label.small.muted", { for: "new-name" }, "A new name, or another class to merge it into"),
      el("div.row", {}, input, submit),
      el(
        "datalist",
        { id: "other-classes" },
        others.map((other) => el("option", { value: other })),
      ),
    ),
    el(
      "div.row",
      {},
      count
        ? links.map(([text, action]) => button(text, leave(action)))
        : button(
            "Remove",
            leave(() => change("remove", {})),
          ),
      button("Close", () => dialog.close(), { kind: "quiet.last" }),
    ),
  );
  input.select();

  function relabel() {
    const typed = input.value.trim();
    submit.disabled = !typed || typed === name;
    fill(submit, others.some((other) => other.toLowerCase() === typed.toLowerCase()) ? "Merge" : "Rename");
  }

  async function rename(event) {
    event.preventDefault();
    const [to, verb] = [input.value.trim(), submit.textContent];
    dialog.close();
    if (await change("rename", { to }))
      toast(verb === "Merge" ? `Merged ${name} into ${to}` : `Renamed ${name} to ${to}`);
  }

  async function change(verb, body) {
    if (!(await save(`classes/${verb}`, { name, ...body }))) return false;
    await refreshStatus();
    state.view.open();
    return true;
  }
}
