// The first page: what waits for a person, how the runs are going, and the latest of them.

import { admin } from "../api/admin.js";
import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { reports } from "../api/reports.js";
import { may } from "../api/signin.js";
import { component, h } from "../lib/dom.js";
import { cost, count, duration, plural } from "../lib/format.js";
import { href } from "../lib/router.js";
import { choice } from "../ui/filters.js";
import { icon } from "../ui/icons.js";
import { empty, fold, heading, loaded, table } from "../ui/parts.js";
import { plot, roundUp } from "../ui/plot.js";
import { newRun, noRuns, runsTable } from "./runs.js";

/** @import {Period} from "../api/reports.js" */
/** @import {Query} from "../lib/router.js" */
/** @import {Icon} from "../ui/icons.js" */
/** @import {Waiting} from "./approvals.js" */

/** @typedef {{by: "hour" | "day", since: string}} Range The current period counts too, so `since` is one short. */

/** @type {Range} */
const fortnight = { by: "day", since: "13d" };
/** @type {Map<string | null, Range>} */
const ranges = new Map([["24h", { by: "hour", since: "23h" }], ["7d", { by: "day", since: "6d" }], ["30d", { by: "day", since: "29d" }], ["90d", { by: "day", since: "89d" }]]);
const failedStatuses = "error,max_steps,over_budget";
/** The pause between readings of what changes slowly and costs more to read, in milliseconds. */
const slowly = 10_000;

export const overviewPage = component("div.page.stack", (/** @type {{query: URLSearchParams, waiting: Waiting}} */ _, signal) => {
  const agents = poll(keel.agents, signal, undefined, slowly);
  return ({ query, waiting }) => {
    const agent = query.get("agent") ?? "";
    const range = query.get("range");
    return [
      heading("Overview", newRun()),
      attention("", waiting),
      h(
        "div.filters",
        {},
        choice("range", "Time", "Last 14 days", [["24h", "Last 24 hours"], ["7d", "Last 7 days"], ["30d", "Last 30 days"], ["90d", "Last 90 days"]], query),
        choice("agent", "Agent", "Any agent", agents.value?.agents.map(({ name }) => [name, name]) ?? [], query),
      ),
      activity(`${range} ${agent}`, { ...(ranges.get(range) ?? fortnight), agent }),
    ];
  };
});

const attention = component("div.attention", (/** @type {Waiting} */ _, signal) => {
  const unknownCalls = { unknown: "true", since: "7d" };
  const unknown = poll(() => keel.runs(unknownCalls), signal, undefined, slowly);
  const deliveries = may("administer") && poll(() => admin.deliveries({ status: "failed" }), signal, undefined, slowly);
  return ({ approvals, questions }) => [
    tile("approvals", ["call to approve", "calls to approve"], href(["approvals"]), approvals.value?.approvals, approvals.value?.next),
    tile("sessions", ["question to answer", "questions to answer"], href(["approvals"], { only: "questions" }), questions.value?.calls, questions.value?.next),
    tile("warn", ["run with unknown calls in 7 days", "runs with unknown calls in 7 days"], href(["runs"], unknownCalls), unknown.value?.runs, unknown.value?.next),
    deliveries && tile("deliveries", ["failed delivery", "failed deliveries"], href(["deliveries"], { status: "failed" }), deliveries.value?.deliveries, deliveries.value?.next),
  ];
});

/**
 * @param {Icon} name
 * @param {[one: string, many: string]} labels
 * @param {string} address
 * @param {unknown[] | undefined} firstPage
 * @param {string | undefined} next
 */
function tile(name, [one, many], address, firstPage, next) {
  const amount = firstPage ? `${firstPage.length}${next ? "+" : ""}` : "–";
  return h("a.card", { href: address, class: Boolean(firstPage?.length) && "due" }, icon(name), h("b", {}, amount), " ", h("span", {}, amount === "1" ? one : many));
}

const activity = component("div.stack", (/** @type {Range & {agent: string}} */ filter, signal) => {
  const { agent, by } = filter;
  const latest = poll(() => keel.runs({ agent, limit: 6 }), signal);
  return () =>
    loaded(latest, ({ runs }) => {
      if (runs.length === 0) return agent ? empty("runs", "This agent has no runs yet") : noRuns();
      return [
        plots("", filter),
        h("header.heading", {}, h("h2", {}, "Latest runs"), h("a", { href: href(["runs"], { agent }) }, "All runs")),
        runsTable(runs),
        h("p.caption", {}, `The plots cover the runs that are still stored, sub-agents' too, by the ${by === "day" ? "day in UTC" : "hour"} that each started in.`),
      ];
    });
});

const labels = {
  day: new Intl.DateTimeFormat("en", { month: "short", day: "numeric", timeZone: "UTC" }),
  hour: new Intl.DateTimeFormat("en", { weekday: "short", hour: "2-digit", minute: "2-digit", hourCycle: "h23" }),
};
const dollars = new Intl.NumberFormat("en", { style: "currency", currency: "USD", maximumSignificantDigits: 3 });
const percent = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 2 });

/** @param {number} value */
const seconds = (value) => duration(1000 * value);

const plots = component("div", (/** @type {Range & {agent: string}} */ filter, signal) => {
  const polled = poll(() => reports.activity(filter), signal, undefined, slowly);
  const label = (/** @type {Period} */ { start }) => labels[filter.by].format(new Date(start));
  const row = (/** @type {Period} */ period) => {
    const { start, runs, failed, usage, seconds: took } = period;
    return { key: start, cells: [label(period), count(runs), count(failed), cost(usage), took ? seconds(took.median) : "–", took ? seconds(took.p95) : "–"] };
  };
  const columns = ["Period.main", "Runs.number.labelled", "Failed.number.labelled", "Cost.number.labelled", "Median.number.labelled", "95th percentile.number.labelled"];
  return () =>
    loaded(polled, ({ periods }) => [
      h("div.plots", {}, fourPlots(periods, label, { agent: filter.agent, since: periods[0]?.start })),
      fold("figures", { summary: h("span.muted", {}, "These figures as a table"), body: () => table(columns, periods.map(row).reverse()) }),
    ]);
});

/**
 * @param {Period[]} periods
 * @param {(period: Period) => string} label
 * @param {Query} sameRuns The filter that lists the periods' runs.
 */
function fourPlots(periods, label, sameRuns) {
  const sum = (/** @type {(period: Period) => number} */ of) => periods.reduce((total, period) => total + of(period), 0);
  const title = (/** @type {string} */ text, /** @type {Query} */ query) => h("a", { href: href(["runs"], { ...sameRuns, ...query }) }, text);
  const [runs, failed, spent] = [sum((p) => p.runs), sum((p) => p.failed), sum((p) => p.usage.dollars ?? 0)];
  const [input, output] = [sum((p) => p.usage.input), sum((p) => p.usage.output)];
  const estimated = periods.some((p) => p.usage.estimated);
  const timed = periods.findLast((p) => p.seconds);
  const counts = { format: count, ceiling: (/** @type {number} */ most) => roundUp(Math.max(most, 2)) };
  return [
    plot("runs", {
      ...counts, title: title("Runs", {}), tone: "runs", headline: count(runs), note: "in all",
      bars: periods.map((p) => ({ label: label(p), value: p.runs, text: plural(p.runs, "run") })),
    }),
    plot("failures", {
      ...counts, title: title("Failures", { status: failedStatuses }), tone: "failures", headline: count(failed), note: runs ? `${percent.format(failed / runs)} of the runs` : "",
      bars: periods.map((p) => ({ label: label(p), value: p.failed, text: `${count(p.failed)} of ${count(p.runs)}` })),
    }),
    plot("cost", {
      format: dollars.format, ceiling: roundUp, title: title("Cost", { sort: "cost" }), tone: "cost", headline: cost({ input, output, cached: 0, dollars: spent, estimated }),
      note: `${plural(input + output, "token")}${!spent && input > 0 ? ", from models with no price" : ""}`,
      bars: periods.map((p) => ({ label: label(p), value: p.usage.dollars ?? 0, text: cost(p.usage) })),
    }),
    plot("time", {
      format: seconds, ceiling: roundUp, title: title("Time to complete", { sort: "time" }), tone: "time", headline: timed?.seconds ? seconds(timed.seconds.median) : "–",
      note: timed ? `median, ${label(timed)}. Pale is the 95th percentile` : "",
      bars: periods.map((p) => ({
        label: label(p), value: p.seconds?.median ?? 0, upper: p.seconds?.p95,
        text: p.seconds ? `${seconds(p.seconds.median)}, 95% in ${seconds(p.seconds.p95)}` : "–",
      })),
    }),
  ];
}
