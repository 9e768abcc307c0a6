// The events that have not yet reached an endpoint under `notify`.

import { admin } from "../api/admin.js";
import { poll } from "../api/poll.js";
import { component, h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { href, queryString } from "../lib/router.js";
import { Action } from "../ui/action.js";
import { choice, pager, search } from "../ui/filters.js";
import { icon } from "../ui/icons.js";
import { badge, empty, heading, loaded, runLink, table, when } from "../ui/parts.js";

/** @import {Delivery} from "../api/admin.js" */
/** @import {Query} from "../lib/router.js" */

const filters = ["status", "endpoint", "run", "cursor"];

export const deliveriesPage = component("div.page.stack", (/** @type {URLSearchParams} */ _) => (query) => {
  const filter = Object.fromEntries([...query].filter(([name]) => filters.includes(name)));
  return [
    heading("Deliveries"),
    h("div.filters", {}, search("endpoint", "Endpoint", query), query.has("run") && search("run", "Run", query), choice("status", "Status", "Any status", [["waiting", "waiting"], ["failed", "failed"]], query)),
    list(queryString(filter), filter),
  ];
});

const list = component("div.stack", (/** @type {Record<string, string>} */ filter, signal) => {
  const polled = poll(() => admin.deliveries(filter), signal);
  const action = new Action();
  const { cursor, ...matching } = filter;
  let outcome = "";
  const retry = (/** @type {Query} */ which) => async () => {
    outcome = "";
    const { retried } = await admin.retryDeliveries(which);
    outcome = `${count(retried)} ${retried === 1 ? "delivery is" : "deliveries are"} being sent again.`;
  };
  const row = (/** @type {Delivery} */ { id, endpoint, run, type, time, status, attempts, next_attempt: next, last_error: error }) => {
    const what = [h("div.line", {}, h("span.mono", {}, type), "to", h("bdi", {}, endpoint)), error && h("p.why.prose", {}, error)];
    const button = action.button("button.quiet", { acts: ["retry delivery", id, endpoint], request: retry({ id, endpoint }) }, icon("retry"), "Retry");
    const tries = `${count(attempts)} ${attempts === 1 ? "attempt" : "attempts"}`;
    return { key: `${endpoint} ${id}`, cells: [badge(status === "failed" ? "error" : status, status), what, runLink(run), tries, next && ["next ", when(next)], when(time), button] };
  };

  return () => [
    loaded(polled, ({ deliveries, next }) => [
      deliveries.length > 0 ? table(["Status.status", "Event.main", "Run", "Tried.number", "Next.number", "Logged.number.extra", ".number"], deliveries.map(row)) : nothing(filter),
      pager(cursor, next),
    ]),
    action.view(),
    h(
      "div.actions",
      {},
      h("span.muted", { role: "status" }, outcome),
      Boolean(polled.value?.deliveries.length) && action.button("button", { acts: ["retry deliveries", queryString(matching)], request: retry(matching) }, icon("retry"), "Retry all"),
    ),
  ];
});

/** @param {Query} filter */
function nothing(filter) {
  if (Object.keys(filter).length > 0) return empty("deliveries", "No delivery matches", h("a", { href: href(["deliveries"]) }, "Clear the filters"));
  return empty("deliveries", "Nothing is undelivered", h("p", {}, "An event for an endpoint under notify in keel.yaml is listed here while it waits to be sent, or if it has failed."));
}
