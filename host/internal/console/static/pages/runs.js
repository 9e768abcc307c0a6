import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { may } from "../api/signin.js";
import { component, h } from "../lib/dom.js";
import { cost, duration, line, totalTokens } from "../lib/format.js";
import { href, queryString, refine } from "../lib/router.js";
import { runTitle } from "../run/title.js";
import { choice, pager, search } from "../ui/filters.js";
import { icon } from "../ui/icons.js";
import { badge, empty, heading, loaded, notice, sessionLink, table, when } from "../ui/parts.js";
import { code } from "../ui/text.js";

/** @import {Run} from "../api/keel.js" */

const statuses = ["queued", "running", "waiting", "completed", "error", "cancelled", "max_steps", "over_budget"];
const incomplete = "error,cancelled,max_steps,over_budget";
/** The filters that links set. Each has a box only while it is in use. */
const linked = { trigger: "Trigger", origin: "Fork or retry of", skill: "Skill", tool: "Tool", model: "Model", label: "Label", until: "Until" };
const filters = ["status", "agent", "since", "session", "tenant", "user", "search", "score", "sort", "unknown", "cursor", ...Object.keys(linked)];

export const runsPage = component("div.page.stack", (/** @type {URLSearchParams} */ _, signal) => {
  const agents = poll(keel.agents, signal, undefined, 5000);
  return (query) => {
    const filter = Object.fromEntries([...query].filter(([name]) => filters.includes(name)));
    const toggleUnknown = () => refine({ unknown: filter.unknown ? "" : "true", cursor: "" });
    return [
      heading("Runs", newRun()),
      h(
        "div.filters",
        { role: "search" },
        search("search", "Words in a run", query),
        search("session", "Session name", query),
        search("tenant", "Tenant", query),
        search("user", "User", query),
        search("score", "Score: helpful<1", query),
        Object.entries(linked).map(([name, label]) => query.has(name) && h("label.named", { key: name }, label, search(name, label, query))),
      ),
      h(
        "div.filters",
        {},
        choice("status", "Status", "Any status", [[incomplete, "Did not complete"], ...statuses.map((status) => [status, status.replace("_", " ")])], query),
        choice("agent", "Agent", "Any agent", agents.value?.agents.map(({ name }) => [name, name]) ?? [], query),
        choice("since", "Started", "Any time", [["1h", "Last hour"], ["24h", "Last day"], ["7d", "Last week"], ["30d", "Last 30 days"]], query),
        choice("sort", "Order", "Newest first", [["cost", "Dearest first"], ["time", "Longest first"]], query),
        h("button", { "aria-pressed": String(Boolean(filter.unknown)), onclick: toggleUnknown }, icon("warn"), "Unknown calls"),
      ),
      list(queryString(filter), filter),
    ];
  };
});

export function newRun() {
  return may("converse") && h("button.primary", { onclick: () => refine({ dialog: "prompt" }) }, icon("plus"), "New run");
}

const list = component("div", (/** @type {Record<string, string>} */ filter, signal) => {
  const page = poll(() => findRuns(filter), signal, undefined, filter.session ? 1500 : 400);
  return () =>
    loaded(page, ({ runs, next, tooMany }) => [
      tooMany && notice("info", `More sessions have that in their names. These are the runs of the latest ${mostSessions}.`),
      runs.length > 0 ? runsTable(runs) : nothing(Object.keys(filter).length > 0),
      pager(filter.cursor, next),
    ]);
});

const mostSessions = 20;

/**
 * Reads a page of runs. If no session has just the name in the filter, it takes those that contain it.
 * @param {Record<string, string>} filter
 * @returns {Promise<{runs: Run[], next?: string, tooMany?: boolean}>}
 */
async function findRuns(filter) {
  const { session, agent, tenant, user } = filter;
  const exists = !session || (await keel.runs({ session, agent, tenant, user, limit: 1 })).runs.length > 0;
  if (exists) return keel.runs(filter);
  const agents = agent ? [agent] : (await keel.agents()).agents.map(({ name }) => name);
  const pages = await Promise.all(agents.map((name) => keel.sessions(name, { search: session, tenant, user, limit: mostSessions + 1 })));
  const latestFirst = pages.flatMap(({ sessions }) => sessions).sort((a, b) => Date.parse(b.updated ?? "") - Date.parse(a.updated ?? ""));
  const names = [...new Set(latestFirst.map((found) => found.session))];
  if (names.length === 0) return { runs: [] };
  return { ...(await keel.runs({ ...filter, session: names.slice(0, mostSessions) })), tooMany: names.length > mostSessions };
}

/** @param {Run[]} runs */
export function runsTable(runs) {
  const columns = ["Status.status", "Prompt.main", "Agent.name", "Session.name.extra", "Steps.number.extra", "Tokens.number.extra", "Cost.number", "Duration.number.extra", "Started.number"];
  return table(columns, runs.map(row));
}

/** @param {Run} run */
function row(run) {
  const { usage, error, unknown_calls: unknown } = run;
  const kind = run.parent_run ? "agent" : run.origin && (run.origin.kind === "retry" ? "retry" : "fork");
  const prompt = [
    h(
      "div.line",
      {},
      kind && h("span.muted", { title: run.parent_run ? "A sub-agent's run" : `A ${run.origin?.kind} of ${run.origin?.run}` }, icon(kind)),
      h("a.row-link", { href: href(["runs", run.run]), "data-item": true }, h("bdi", {}, runTitle(run, 200) || run.run)),
      Boolean(unknown) && badge("unknown", `${unknown} unknown`),
    ),
    error && h("div.why", {}, line(error.message, 400)),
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
  return noRuns();
}

export function noRuns() {
  const help = may("administer") && [h("p", {}, "Send a prompt from here or from a terminal, and its run appears at once."), code('kctl ask "What files are here?"')];
  return empty("runs", "No runs yet", help, newRun());
}
