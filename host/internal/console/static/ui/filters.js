// Controls that narrow or page a list. Each keeps its value in the address.

import { h } from "../lib/dom.js";
import { href, refine, route } from "../lib/router.js";

/** @param {string} name */
function setter(name) {
  return (/** @type {Event} */ event) => refine({ [name]: /** @type {HTMLInputElement} */ (event.target).value, cursor: "" });
}

/**
 * @param {string} name
 * @param {string} label
 * @param {URLSearchParams} query
 */
export function search(name, label, query) {
  return h("input", { type: "search", name, placeholder: label, "aria-label": label, value: query.get(name) ?? "", onchange: setter(name), onsearch: setter(name), "data-search": true });
}

/**
 * @param {string} name
 * @param {string} title
 * @param {string} any The label of no choice.
 * @param {string[][]} options Each a value and its label.
 * @param {URLSearchParams} query
 */
export function choice(name, title, any, options, query) {
  const chosen = query.get(name) ?? "";
  const all = [["", any], ...options];
  if (!all.some(([value]) => value === chosen)) all.push([chosen, chosen]);
  return h("select", { name, "aria-label": title, onchange: setter(name) }, all.map(([value, label]) => h("option", { key: value, value, selected: value === chosen }, label)));
}

/**
 * @param {string | number | undefined} cursor Of this page.
 * @param {string | undefined} next
 */
export function pager(cursor, next) {
  const { path, query } = route();
  const link = (/** @type {string} */ label, /** @type {string} */ cursor) => h("a.button", { href: href(path, { ...Object.fromEntries(query), cursor }) }, label);
  return Boolean(cursor || next) && h("div.actions", {}, Boolean(cursor) && link("First page", ""), next && link("Next page", next));
}
