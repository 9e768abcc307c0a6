// The keyboard's shortcuts. None approves, denies or cancels: a stray key must not.

import { h } from "../lib/dom.js";
import { go, refine } from "../lib/router.js";
import { dialog } from "./dialog.js";
import { switchTheme } from "./theme.js";

/** @type {[keys: string, does: string, act: () => void][]} */
const shortcuts = [
  ["g o", "Go to the overview", () => go(["overview"])],
  ["g r", "Go to runs", () => go(["runs"])],
  ["g a", "Go to approvals", () => go(["approvals"])],
  ["g s", "Go to sessions", () => go(["sessions"])],
  ["g k", "Go to skills", () => go(["skills"])],
  ["g t", "Go to triggers", () => go(["triggers"])],
  ["j", "Next row or step", () => move(1)],
  ["k", "Previous row or step", () => move(-1)],
  ["/", "Filter, search or write", () => all("[data-search]")[0]?.focus()],
  ["n", "New run", () => refine({ dialog: "prompt" })],
  ["t", "Light or dark", switchTheme],
  ["?", "These shortcuts", () => refine({ dialog: "keys" })],
];

let previous = "";
/** The key of the last shortcut, until another press begins. */
let used = "";

/** @param {KeyboardEvent} event */
export function onKey(event) {
  // Held down, a shortcut would act again and again, or be typed into the field that it opened.
  if (event.repeat && event.key === used && !["j", "k"].includes(previous)) return event.preventDefault();
  used = "";
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (event.target instanceof HTMLElement && event.target.matches("input, textarea, select")) {
    if (event.key !== "Escape" || event.isComposing) return;
    event.preventDefault(); // The browser would empty a search box.
    event.target.blur();
    return;
  }
  if (event.repeat && previous === "g") return;
  const pressed = previous === "g" ? `g ${event.key}` : event.key;
  previous = pressed;
  const act = shortcuts.find(([keys]) => keys === pressed)?.[2];
  if (!act) return;
  used = event.key;
  event.preventDefault();
  act();
}

/** @param {string} selector */
function all(selector) {
  return [...document.querySelectorAll(selector)].filter((element) => element instanceof HTMLElement);
}

/** @param {number} by */
function move(by) {
  const items = all("[data-item]");
  const at = items.findLastIndex((item) => item.contains(document.activeElement));
  items[at < 0 ? 0 : at + by]?.focus();
}

export function keysDialog() {
  const rows = shortcuts.flatMap(([keys, does]) => [h("dt", {}, keys.split(" ").map((key) => h("kbd", {}, key))), h("dd", {}, does)]);
  return dialog("Keyboard shortcuts", "small", h("dl.pairs", {}, rows));
}
