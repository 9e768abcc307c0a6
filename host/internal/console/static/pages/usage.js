// What each tenant, user, agent, model or version of an agent has used, and how its runs were scored.

import { poll } from "../api/poll.js";
import { reports } from "../api/reports.js";
import { may } from "../api/signin.js";
import { component, h } from "../lib/dom.js";
import { cost, count, plural } from "../lib/format.js";
import { href, queryString } from "../lib/router.js";
import { choice, pager } from "../ui/filters.js";
import { empty, facts, heading, loaded, ownerName, table, when } from "../ui/parts.js";
import { scoreValue } from "../ui/scores.js";

/** @import {UsageTotal} from "../api/reports.js" */
/** @import {Query} from "../lib/router.js" */

const groups = new Map([["agent", "Agent"], ["tenant", "Tenant"], ["user", "User"], ["model", "Model"], ["spec", "Spec"], ["day", "Day"]]);
const narrowing = ["tenant", "user", "agent"];
const pageSize = 100;

export const usagePage = component("div.page.stack", (/** @type {URLSearchParams} */ _) => (query) => {
  const by = query.get("by") ?? "agent";
  const since = query.get("since") ?? "";
  const only = Object.fromEntries([...query].filter(([name]) => narrowing.includes(name)));
  const filter = { ...only, by, since: since === "all" ? "" : since || "29d" };
  const tabs = [...groups].filter(([name]) => may("inspect") || !["model", "spec"].includes(name));
  const clear = (/** @type {string} */ name) => h("a.button", { key: name, href: href(["usage"], { ...only, by, since, [name]: "" }), title: `Show every ${name}` }, `${name}: `, h("bdi", {}, only[name]), " ×");
  return [
    heading("Usage"),
    h("div.tabs", {}, tabs.map(([name, label]) => h("a", { key: name, href: href(["usage"], { ...only, by: name, since }), "aria-current": name === by && "true" }, label))),
    h("div.filters", {}, choice("since", "Time", "Last 30 days", [["0d", "Today"], ["6d", "Last 7 days"], ["89d", "Last 90 days"], ["all", "All time"]], query), Object.keys(only).map(clear)),
    totals(queryString(filter), { filter, kept: { ...only, since }, from: Number(query.get("cursor")) || 0 }),
  ];
});

/** @typedef {{filter: Query & {by: string}, kept: Query, from: number}} Shown `kept` is what a link to a narrower view keeps. */

const totals = component("div", (/** @type {Shown} */ { filter }, signal) => {
  const polled = poll(() => reports.usage(filter), signal, undefined, 5000);
  const { by } = filter;
  return ({ kept, from }) =>
    loaded(polled, ({ usage }) => {
      if (usage.length === 0) return empty("usage", "Nothing was used in this time");
      const sum = (/** @type {(total: UsageTotal) => number} */ of) => usage.reduce((all, total) => all + of(total), 0);
      const dollars = sum((total) => total.dollars ?? 0);
      const weight = (/** @type {UsageTotal} */ total) => (dollars ? (total.dollars ?? 0) : total.input + total.output);
      const whole = sum(weight) || 1;
      // Specs and days come in order of time, in which they are compared.
      const ordered = by === "spec" || by === "day" ? usage : usage.toSorted((a, b) => weight(b) - weight(a));
      const rows = ordered.slice(from, from + pageSize).map((total) => row(total, by, kept, weight(total) / whole));
      const figures = ["Runs.number.labelled", "Input.number.labelled", "Cached.number.extra", "Output.number.labelled", "Cost.number"];
      return [
        facts([["Runs", count(sum((total) => total.runs))], ["Tokens", count(sum((total) => total.input + total.output))], ["Cost", cost({ input: 0, output: 0, cached: 0, dollars })]]),
        table([`${groups.get(by)}.main`, "Mean scores.means", ...figures, `Share of ${dollars ? "cost" : "tokens"}.extra`], rows),
        pager(from, from + pageSize < usage.length ? String(from + pageSize) : undefined),
        h("p.caption", {}, by === "spec" && "A spec is one version of an agent: its system prompt, models, tools and limits. ", "Days are in UTC. A model with no price adds no cost."),
      ];
    });
});

/**
 * @param {UsageTotal} total
 * @param {string} by
 * @param {Query} kept
 * @param {number} share From 0 to 1.
 */
function row(total, by, kept, share) {
  const { tenant, user, agent, model, day, spec, runs, input, cached, output, scores = {} } = total;
  const mean = (/** @type {[string, {mean: number, count: number}]} */ [name, score]) =>
    h("span.chip", { key: name, title: `The mean of ${plural(score.count, "score")}` }, h("bdi", {}, name), " ", h("b", {}, scoreValue(score.mean)), ` (${count(score.count)})`);
  const meter = h("div.share", {}, h("span.meter", { vars: { width: `${100 * share}%` } }), `${Math.round(100 * share)}%`);
  return {
    key: JSON.stringify([tenant, user, agent, model, day, spec]),
    cells: [h("div.line", {}, groupName(total, by, kept)), h("div.chips", {}, Object.entries(scores).map(mean)), count(runs), count(input), count(cached), count(output), cost(total), meter],
  };
}

/**
 * A tenant leads to its users, a user to its agents, and an agent to its specs.
 * @param {UsageTotal} total
 * @param {string} by
 * @param {Query} kept
 */
function groupName({ tenant, user, agent, model, day, spec, first_used: first }, by, kept) {
  const link = (/** @type {string} */ text, /** @type {Query} */ query) => h("a.row-link", { href: href(["usage"], { ...kept, ...query }), "data-item": true }, h("bdi", {}, text));
  const none = h("span.muted", {}, tenant ? [h("bdi", {}, tenant), ", no user"] : `No ${by}`);
  switch (by) {
    case "tenant":
      return tenant ? link(tenant, { by: "user", tenant }) : none;
    case "user":
      return user ? link(ownerName({ tenant, user }), { by: "agent", tenant, user }) : none;
    case "agent":
      return agent ? link(agent, { by: may("inspect") ? "spec" : "day", agent }) : none;
    case "spec":
      return [h("span", {}, agent), h("span.mono.muted", {}, spec?.slice(0, 8)), first && h("span.caption", {}, "first used ", when(first))];
  }
  return model ?? day ?? none;
}
