// A fork or a retry beside the run that it came from, step by step.

import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { component, h } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { indented } from "../lib/json.js";
import { href } from "../lib/router.js";
import { alerts } from "../run/alerts.js";
import { figures } from "../run/figures.js";
import { allResults, keptResults } from "../run/kept.js";
import { liveTranscript, outcome, stepCard } from "../run/steps.js";
import { liveSummary } from "../run/summary.js";
import { runTitle } from "../run/title.js";
import { waterfall } from "../run/waterfall.js";
import { conversation } from "../ui/messages.js";
import { badge, empty, facts, fold, heading, loaded, notice, runLink } from "../ui/parts.js";
import { code } from "../ui/text.js";

/** @import {Origin} from "../api/keel.js" */
/** @import {Child} from "../lib/dom.js" */
/** @import {Result} from "../run/kept.js" */
/** @import {Transcript} from "../run/transcript.js" */

export const comparePage = component("div.page.full", (/** @type {string} */ id, signal) => {
  const summary = poll(() => keel.run(id), signal, (run) => Boolean(run.origin) || run.status !== "queued", 400);
  return () =>
    loaded(summary, (run) => [
      h("p.crumbs", {}, h("a", { href: href(["runs"]) }, "Runs"), runLink(id), h("span", {}, "Compare")),
      heading(h("bdi", {}, runTitle(run, 120))),
      run.origin
        ? sideBySide("", { id, origin: run.origin })
        : run.status === "queued"
          ? notice("info", "The run is queued. It is shown beside its original once it starts.")
          : empty("compare", "This run has no original", h("p", {}, "Fork it at one of its steps, and the two are shown here.")),
    ]);
});

const sideBySide = component("div.stack", (/** @type {{id: string, origin: Origin}} */ { id, origin }, signal) => {
  /** @type {(run: string, shared: number) => ReturnType<typeof liveTranscript> & {run: string, shared: number, summary: ReturnType<typeof liveSummary>}} */
  const side = (run, shared) => {
    const live = liveTranscript(run, signal);
    return { run, shared, ...live, summary: liveSummary(run, live.transcript, signal) };
  };
  // `shared` is how many of a side's own steps the other has too. Each run counts its own from 1.
  const [original, fork] = [side(origin.run, origin.step - 1), side(id, 0)];
  const sides = [original, fork];
  const kind = origin.kind === "retry" ? "Retry" : "Fork";
  const nameOf = (/** @type {typeof original} */ one) => (one === original ? "Original" : `${kind} at step ${original.transcript.keptSteps + origin.step}`);
  /** @type {(key: string | number, view: (side: typeof original) => Child) => ReturnType<typeof h>} */
  const pair = (key, view) => h("div.pair", { key }, sides.map((side) => h("div.stack", { "data-side": nameOf(side) }, view(side))));
  const keptSteps = () =>
    pair("kept", ({ run, transcript, shared }) => [
      ...conversation(transcript.kept),
      ...transcript.steps.slice(0, shared).map((step) => stepCard(run, step, undefined, transcript.keptSteps)),
    ]);

  return () => [
    pair("head", (side) => {
      const status = side.transcript.ending?.status ?? side.summary.value?.status;
      const problem = side.summary.problem ?? side.stream.problem;
      return [
        h("h2.side", {}, nameOf(side), status && badge(status), runLink(side.run)),
        problem?.status ? notice("bad", problem.message) : facts(figures(side.transcript)),
        ...alerts(side.run, side.transcript),
      ];
    }),
    pair("timeline", ({ run, transcript }) => waterfall(run, transcript, transcript.keptSteps)),
    fork.transcript.keptSteps > 0 && fold("kept", { class: "kept", summary: `${plural(fork.transcript.keptSteps, "step")} kept from the original`, body: keptSteps }),
    ...replacements(original.transcript, fork.transcript).map(({ before, after }) =>
      pair(`result ${after.id}`, (side) => (side === original ? resultCard("Result", before) : resultCard("Replaced result", after))),
    ),
    ...Array.from({ length: Math.max(...sides.map(({ transcript, shared }) => transcript.steps.length - shared)) }, (_, i) =>
      pair(i, ({ run, transcript, shared }) => transcript.steps.slice(shared + i, shared + i + 1).map((step) => stepCard(run, step, undefined, transcript.keptSteps))),
    ),
    pair("outcome", ({ transcript }) => outcome(transcript)),
  ];
});

/**
 * The kept results that a fork has otherwise than its original.
 * @param {Transcript} original
 * @param {Transcript} fork
 */
function replacements(original, fork) {
  const originals = allResults(original);
  return keptResults(fork).flatMap((results, step) =>
    results.flatMap((after) => {
      const before = originals[step]?.find(({ id }) => id === after.id);
      const differs = before && ((before.output ?? "") !== after.output || (before.status === "ok") !== (after.status === "ok"));
      return differs ? [{ before, after }] : [];
    }),
  );
}

/**
 * @param {string} title
 * @param {Result} result
 */
function resultCard(title, { name, output, status }) {
  return h("section.card.replaced", {}, h("h3", {}, `${title} of `, h("span.mono", {}, name), status !== "ok" && badge(status)), code(indented(output)));
}
