import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { may } from "../api/signin.js";
import { component, h } from "../lib/dom.js";
import { go, href } from "../lib/router.js";
import { alerts } from "../run/alerts.js";
import { figures } from "../run/figures.js";
import { forkDialog } from "../run/fork.js";
import { keptView } from "../run/kept.js";
import { eventLog } from "../run/log.js";
import { requestDialog } from "../run/request.js";
import { revealer } from "../run/reveal.js";
import { liveTranscript, outcome, stepCard } from "../run/steps.js";
import { liveSummary } from "../run/summary.js";
import { runTitle } from "../run/title.js";
import { waterfall } from "../run/waterfall.js";
import { Action } from "../ui/action.js";
import { icon } from "../ui/icons.js";
import { badge, empty, facts, heading, loaded, notice, ownerName, panel, runLink, sessionLink, when } from "../ui/parts.js";
import { scoresPanel } from "../ui/scores.js";
import { attachments, prose } from "../ui/text.js";

/** @import {Run} from "../api/keel.js" */
/** @import {Transcript} from "../run/transcript.js" */

/** @param {Run} run */
const title = (run) => runTitle(run, 120);

export const runPage = component("div.page", (/** @type {{id: string, query: URLSearchParams}} */ { id }, signal) => {
  const { transcript, stream } = liveTranscript(id, signal);
  const summary = liveSummary(id, transcript, signal);
  const offshoots = poll(() => keel.runs({ origin: id, limit: 10 }), signal, undefined, 3000);
  const action = new Action();
  const reveal = revealer(signal);

  return ({ query }) => {
    if (summary.problem?.status === 404) {
      return empty("runs", "There is no such run", h("p", {}, "It may have been erased with its session, or be older than the retention."));
    }
    const call = query.get("call") ?? undefined;
    reveal(call ? `${id} call ${call}` : query.has("step") ? `${id} step ${query.get("step")}` : "");
    const [dialog, step] = query.get("dialog")?.split("-") ?? [];
    const showLog = query.get("view") === "events";

    return loaded({ ...summary, problem: summary.problem ?? stream.problem }, (run) => [
      h("p.crumbs", {}, h("a", { href: href(["runs"]) }, "Runs"), h("span.mono", {}, id)),
      heading([h("bdi", {}, title(run) || "No prompt"), badge(transcript.ending?.status ?? run.status)], controls(run, transcript, action)),
      action.view(),
      facts([
        ["Agent", h("a", { href: href(["runs"], { agent: run.agent }) }, run.agent)],
        ["Session", sessionLink(run)],
        ["Caller", run.caller && h("a", { href: href(["runs"], { tenant: run.caller.tenant, user: run.caller.user }) }, h("bdi", {}, ownerName(run.caller)))],
        ["Labels", run.labels && h("bdi", {}, Object.entries(run.labels).map((label) => label.join("=")).join(", "))],
        ["Started", when(run.time)],
        ...figures(transcript),
        ["Trigger", run.trigger && h("a", { href: href(["runs"], { trigger: run.trigger }) }, run.trigger)],
        ["Sub-agent of", run.parent_run && runLink(run.parent_run)],
        [run.origin?.kind === "retry" ? "Retry of" : "Fork of", run.origin && [runLink(run.origin.run), ` at step ${run.origin.step}`]],
      ]),
      ...alerts(id, transcript),
      offshoots.value && offshootLinks(id, offshoots.value),
      waterfall(id, transcript),
      h(
        "div.tabs",
        {},
        h("a", { href: href(["runs", id]), "aria-current": !showLog && "true" }, "Steps"),
        h("a", { href: href(["runs", id], { view: "events" }), "aria-current": showLog && "true" }, "Events"),
      ),
      showLog ? eventLog(transcript) : transcriptView(run, transcript, call),
      !showLog && transcript.ending && scoresPanel("", id),
      dialog === "request" && may("inspect") && requestDialog(`request ${step}`, { run: id, step: Number(step) }),
      dialog === "fork" && may("operate") && forkDialog(`fork ${step}`, { run: id, step: Number(step), transcript }),
    ]);
  };
});

/**
 * Links to a run's retries and forks.
 * @param {string} id
 * @param {{runs: Run[], next?: string}} page
 */
function offshootLinks(id, { runs, next }) {
  const row = (/** @type {Run} */ { run, origin, status, time }) =>
    h("li", { key: run }, origin?.kind === "retry" ? "Retried as " : `Forked at step ${origin?.step} as `, runLink(run), badge(status), when(time));
  const all = next && h("li", {}, h("a", { href: href(["runs"], { origin: id }) }, "All its forks and retries"));
  return runs.length > 0 && h("ul.card.offshoots", { "aria-label": "Retries and forks" }, runs.map(row), all);
}

/**
 * @param {Run} run
 * @param {Transcript} transcript
 * @param {string | undefined} call
 */
function transcriptView(run, transcript, call) {
  const { prompt } = transcript;
  const input = prompt?.input ?? run.input;
  return h(
    "div.stack",
    {},
    (input !== title(run) || prompt?.attachments) && panel("Prompt", prose(input), attachments(prompt?.attachments)),
    !prompt && run.status === "queued" && notice("info", "The prompt is stored. It starts when its session and its agent are free."),
    run.steps > 0 && !transcript.ending && run.status === "queued" && notice("info", "It waits for one of its agent's max_running slots."),
    keptView(transcript),
    transcript.steps.map((step) => stepCard(run.run, step, call)),
    outcome(transcript),
  );
}

/**
 * @param {Run} run
 * @param {Transcript} transcript
 * @param {Action} action
 */
function controls({ run, origin, parent_run: parent, ended }, transcript, action) {
  const cancel = () => keel.control(run, "cancel");
  const retry = async () => go(["runs", (await keel.retry(run)).run]);
  return [
    origin && h("a.button", { href: href(["runs", run, "compare"]) }, icon("compare"), "Compare"),
    may("converse") && !transcript.ending && !ended && action.button("button.danger", { acts: ["cancel", run], request: cancel, disabled: transcript.cancelling }, icon("stop"), "Cancel"),
    may("operate") && transcript.ending && transcript.ending.status !== "completed" && !parent && action.button("button", { acts: ["retry", run], request: retry }, icon("retry"), "Retry"),
  ];
}
