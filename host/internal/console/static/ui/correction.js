import { h } from "../lib/dom.js";
import { redraw } from "../lib/frame.js";
import { fields, parse, pretty } from "../lib/json.js";
import { field } from "./parts.js";
import { spelled } from "./text.js";

/**
 * A person's edits to the arguments of a call: a field for each, or all of them as JSON, where some can be added or removed.
 * An argument that was not edited keeps its value exactly, though a text field would change its line endings.
 */
export class Correction {
  /** @type {Map<string, string>} What was typed, by argument. */
  #typed = new Map();
  /** @type {{first: string, now: string} | undefined} */
  #json;
  #original;

  /** @param {unknown} original */
  constructor(original) {
    this.#original = original;
  }

  /** Returns the corrected arguments, or undefined if they are the original ones. It throws if some cannot be read. */
  value() {
    const corrected = this.#json ? readJSON("The arguments", this.#json.now) : this.#fromFields();
    return pretty(corrected) === pretty(this.#original) ? undefined : corrected;
  }

  #fromFields() {
    return Object.fromEntries(fields(this.#original).map(([name, value]) => {
      const typed = this.#typed.get(name);
      if (typed === undefined) return [name, value];
      return [name, typeof value === "string" ? typed : readJSON(name, typed)];
    }));
  }

  #switchToJSON() {
    let first;
    try {
      first = pretty(this.#fromFields());
    } catch {
      return; // The card says which field to mend first.
    }
    this.#json = { first, now: first };
    redraw();
  }

  view() {
    const json = this.#json;
    if (json) return h("div.correction", { key: "json" }, field("Arguments, as JSON", editor("arguments", json.first, true, (text) => (json.now = text))));
    const one = (/** @type {[string, unknown]} */ [name, value], /** @type {number} */ i) => {
      const box = editor(`argument ${name}`, typeof value === "string" ? value : pretty(value), i === 0, (text) => this.#typed.set(name, text));
      return h("label.field", { key: name }, h("span.mono", {}, spelled(name)), box);
    };
    return h("div.correction", {}, fields(this.#original).map(one), h("button.quiet", { type: "button", onclick: () => this.#switchToJSON() }, "Edit as JSON"));
  }
}

/**
 * @param {string} name
 * @param {string} text
 * @param {boolean} focused
 * @param {(text: string) => void} keep
 */
function editor(name, text, focused, keep) {
  const oninput = (/** @type {Event} */ event) => {
    keep(/** @type {HTMLTextAreaElement} */ (event.target).value);
    redraw();
  };
  const rows = Math.min(text.split("\n").length, 12);
  // A phone's keyboard must not change an id or a command by itself.
  const verbatim = { spellcheck: "false", autocapitalize: "off", autocorrect: "off" };
  return h("textarea.mono", { name, rows, oninput, ...verbatim, mounted: (element) => focused && element.focus() }, text);
}

/**
 * @param {string} what
 * @param {string} text
 */
function readJSON(what, text) {
  try {
    return parse(text);
  } catch {
    throw new Error(`${what} must be JSON, such as 40, true, "text" or {"id": 7}.`);
  }
}
