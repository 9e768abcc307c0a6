// Small views that several pages share.

import { component, h } from "../lib/dom.js";
import { fromNow } from "../lib/format.js";
import { redraw } from "../lib/frame.js";
import { href } from "../lib/router.js";
import { icon } from "./icons.js";

/** @import {Polled} from "../api/poll.js" */
/** @import {Child, Maybe} from "../lib/dom.js" */
/** @import {Icon} from "./icons.js" */

/** @type {Record<string, string>} */
const tones = {
  completed: "good", ok: "good", approved: "good", answered: "good", active: "good",
  running: "busy",
  waiting: "warn", paused: "warn", max_steps: "bad", over_budget: "bad",
  error: "bad", stopped: "bad", broken: "bad",
  unknown: "alarm",
};

/**
 * @param {string} status
 * @param {string} label
 */
export function badge(status, label = status.replaceAll("_", " ")) {
  return h("span.badge", { class: Object.hasOwn(tones, status) && tones[status] }, label);
}

/**
 * @param {"info" | "warn" | "bad" | "alarm"} tone
 * @param {Child[]} body
 */
export function notice(tone, ...body) {
  return h("div.notice", { class: tone, role: tone === "bad" && "alert" }, icon(tone === "info" ? "info" : "warn"), h("div", {}, ...body));
}

/**
 * @param {Child} title
 * @param {Child[]} actions
 */
export function heading(title, ...actions) {
  return h("header.heading", {}, h("h1", {}, title), h("div.actions", {}, ...actions));
}

/**
 * @param {Icon} name
 * @param {string} title
 * @param {Child[]} help
 */
export function empty(name, title, ...help) {
  return h("div.empty", {}, icon(name), h("h2", {}, title), ...help);
}

/**
 * @param {string} title
 * @param {Child[]} body
 */
export function panel(title, ...body) {
  return h("section.card.step", {}, h("header", {}, h("h3", {}, title)), h("div.reply", {}, ...body));
}

/** @param {string} time */
export function when(time) {
  return h("time", { datetime: time, title: new Date(time).toLocaleString() }, fromNow(Date.parse(time)));
}

/** @typedef {import("../api/keel.js").Owner} Owner */

/** @param {Owner & {agent: string, session: string, caller?: Owner}} ref */
export function sessionLink({ agent, session, ...rest }) {
  const { tenant, user } = rest.caller ?? rest;
  const title = tenant || user ? `${session} of ${ownerName({ tenant, user })}` : session;
  return h("a", { href: href(["sessions", agent, session], { tenant, user }), title }, h("bdi", {}, session));
}

/** @param {Owner} owner Its name is empty for the operator. */
export function ownerName({ tenant, user = "" }) {
  return tenant ? `${tenant}/${user}` : user;
}

/** @param {string} run */
export function runLink(run) {
  return h("a.mono", { href: href(["runs", run]) }, run);
}

/** @param {[string, Child][]} pairs Those with no value are left out. */
export function facts(pairs) {
  return h("dl.facts", {}, pairs.map(([name, value]) => Boolean(value) && h("div", { key: name }, h("dt", {}, name), h("dd", {}, value))));
}

/**
 * A column is named by its heading, which may be followed by a dot and its cells' class.
 * @param {string[]} columns
 * @param {{key: string, cells: Child[]}[]} rows
 */
export function table(columns, rows) {
  const split = columns.map((column) => column.split("."));
  const classOf = (/** @type {number} */ i) => split[i]?.slice(1).join(" ");
  // On a phone, a heading follows its cell's number as a unit.
  const unit = (/** @type {number} */ i, /** @type {Child} */ cell) => (cell === "1" ? split[i]?.[0]?.replace(/s$/, "") : split[i]?.[0]);
  return h(
    "table.card",
    {},
    h("thead", {}, h("tr", {}, split.map(([title], i) => h(title ? "th" : "td", { class: classOf(i) }, title)))),
    h("tbody", {}, rows.map(({ key, cells }) => h("tr", { key }, cells.map((cell, i) => h("td", { class: classOf(i), "data-title": unit(i, cell) }, cell))))),
  );
}

/**
 * Shows what a poll has read, and why it cannot read. The shell tells of a server that is gone.
 * @template T
 * @param {Polled<T>} polled
 * @param {(value: T) => Child} view
 */
export function loaded({ value, problem }, view) {
  const refusal = problem?.status ? notice("bad", problem.message) : undefined;
  return h("div.stack", {}, refusal, value ? view(value) : !refusal && h("p.loading", { role: "status" }, "Loading…"));
}

/** @typedef {{summary: Child, body: () => Child, open?: boolean, class?: string}} Fold */

/** A part that folds away. Its body is built only while it is open, and it stays open once `open` has been true. */
export const fold = component("div.fold", (/** @type {Fold} */ first) => {
  let [open, asked] = [Boolean(first.open), first.open];
  const toggle = (/** @type {Event} */ event) => {
    event.preventDefault();
    open = !open;
    redraw();
  };
  return (input) => {
    if (input.open && !asked) open = true;
    asked = input.open;
    return h("details", { open, class: input.class }, h("summary", { onclick: toggle }, input.summary), open && h("div.fold-body", {}, input.body()));
  };
});

/**
 * @param {string} label
 * @param {Maybe[]} control
 */
export function field(label, ...control) {
  return h("label.field", {}, h("span", {}, label), control);
}
