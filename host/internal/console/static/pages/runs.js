import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { component, h } from "../lib/dom.js";
import { cost, duration, line, totalTokens } from "../lib/format.js";
import { href, queryString, refine } from "../lib/router.js";
import { choice, pager, search } from "../ui/filters.js";
import { icon } from "../ui/icons.js";
import { badge, empty, heading, loaded, sessionLink, table, when } from "../ui/parts.js";
import { code } from "../ui/text.js";

/** @import {Run} from "../api/keel.js" */
/** @import {Query} from "../lib/router.js" */

const statuses = ["queued", "running", "waiting", "completed", "error", "cancelled", "max_steps", "over_budget"];
const filters = ["status", "agent", "since", "session", "tenant", "user", "search", "sort", "unknown", "cursor"];

export const runsPage = component("div.page.stack", (/** @type {URLSearchParams} */ _, signal) => {
  const agents = poll(keel.agents, signal, ({ agents }) => agents.length > 0);
  return (query) => {
    const filter = Object.fromEntries([...query].filter(([name]) => filters.includes(name)));
    const toggleUnknown = () => refine({ unknown: filter.unknown ? "" : "true", cursor: "" });
    return [
      heading("Runs", newRun()),
      h(
        "div.filters",
        {},
        search("session", "Session name", query),
        search("search", "Words in a run", query),
        (query.has("tenant") || query.has("user")) && [search("tenant", "Tenant", query), search("user", "User", query)],
        choice("status", "Any status", statuses.map((status) => [status, status.replace("_", " ")]), query),
        choice("agent", "Any agent", agents.value?.agents.map(({ name }) => [name, name]) ?? [], query),
        choice("since", "Any time", [["1h", "Last hour"], ["24h", "Last day"], ["7d", "Last week"], ["30d", "Last 30 days"]], query),
        choice("sort", "Newest first", [["cost", "Dearest first"], ["time", "Longest first"]], query),
        h("button", { "aria-pressed": String(Boolean(filter.unknown)), onclick: toggleUnknown }, icon("warn"), "Unknown calls"),
      ),
      list(queryString(filter), filter),
    ];
  };
});

function newRun() {
  return h("button.primary", { onclick: () => refine({ dialog: "prompt" }) }, icon("plus"), "New run");
}

const list = component("div", (/** @type {Query} */ filter, signal) => {
  const page = poll(() => keel.runs(filter), signal, undefined, 400);
  const columns = ["Status.status", "Prompt.main", "Agent.name", "Session.name.extra", "Steps.number.extra", "Tokens.number.extra", "Cost.number", "Duration.number.extra", "Started.number"];
  return () =>
    loaded(page, ({ runs, next }) => [
      runs.length > 0 ? table(columns, runs.map(row)) : nothing(Object.keys(filter).length > 0),
      pager(filter.cursor, next),
    ]);
});

/** @param {Run} run */
function row(run) {
  const { usage, error, unknown_calls: unknown } = run;
  const kind = run.parent_run ? "agent" : run.origin && (run.origin.kind === "retry" ? "retry" : "fork");
  const prompt = [
    h(
      "div.line",
      {},
      kind && h("span.muted", { title: run.parent_run ? "A sub-agent's run" : `A ${run.origin?.kind} of ${run.origin?.run}` }, icon(kind)),
      h("a.row-link", { href: href(["runs", run.run]), "data-item": true }, h("bdi", {}, line(run.input) || run.run)),
      Boolean(unknown) && badge("unknown", `${unknown} unknown`),
    ),
    error && h("div.why", {}, line(error.message)),
  ];
  const took = run.status !== "queued" && duration((run.ended ? Date.parse(run.ended) : Date.now()) - Date.parse(run.time));
  const figure = (/** @type {string} */ text) => h("span", { title: usage.estimated && "Estimated: the provider reported no usage" }, text);
  return {
    key: run.run,
    cells: [badge(run.status), prompt, run.agent, sessionLink(run), String(run.steps), figure(totalTokens(usage)), figure(cost(usage)), took, when(run.time)],
  };
}

/** @param {boolean} filtered */
function nothing(filtered) {
  if (filtered) return empty("runs", "No run matches", h("a", { href: href(["runs"]) }, "Clear the filters"));
  return empty("runs", "No runs yet", h("p", {}, "Send a prompt from here or from a terminal, and its run appears at once."), code('kctl ask "What files are here?"'), newRun());
}
