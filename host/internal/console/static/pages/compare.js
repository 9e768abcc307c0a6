// A fork or a retry beside the run that it came from, step by step.

import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { component, h } from "../lib/dom.js";
import { line, plural } from "../lib/format.js";
import { href } from "../lib/router.js";
import { alerts } from "../run/alerts.js";
import { figures } from "../run/figures.js";
import { liveTranscript, outcome, stepCard } from "../run/steps.js";
import { waterfall } from "../run/waterfall.js";
import { badge, empty, facts, fold, heading, loaded, notice, runLink } from "../ui/parts.js";

/** @import {Origin} from "../api/keel.js" */
/** @import {Child} from "../lib/dom.js" */

export const comparePage = component("div.page.full", (/** @type {string} */ id, signal) => {
  const summary = poll(() => keel.run(id), signal, (run) => Boolean(run.origin) || run.status !== "queued");
  return () =>
    loaded(summary, ({ origin, input, status }) => [
      h("p.crumbs", {}, h("a", { href: href(["runs"]) }, "Runs"), runLink(id), h("span", {}, "Compare")),
      heading(h("bdi", {}, line(input, 120))),
      origin
        ? sideBySide("", { id, origin })
        : status !== "queued" && empty("compare", "This run has no original", h("p", {}, "Fork it at one of its steps, and the two are shown here.")),
    ]);
});

const sideBySide = component("div.stack", (/** @type {{id: string, origin: Origin}} */ { id, origin }, signal) => {
  // The new run counts its steps from 1, so the original's are that many ahead.
  const kept = origin.step - 1;
  const original = { name: "Original", run: origin.run, ahead: kept, ...liveTranscript(origin.run, signal) };
  const sides = [original, { name: `${origin.kind === "retry" ? "Retry" : "Fork"} at step ${origin.step}`, run: id, ahead: 0, ...liveTranscript(id, signal) }];
  /** @type {(key: string | number, view: (side: typeof original) => Child) => ReturnType<typeof h>} */
  const pair = (key, view) => h("div.pair", { key }, sides.map((side) => h("div.stack", { "data-side": side.name }, view(side))));
  const keptSteps = () => original.transcript.steps.slice(0, kept).map((step) => stepCard(origin.run, step));

  return () => [
    pair("head", ({ name, run, transcript, stream }) => [
      h("h2.side", {}, name, badge(transcript.status), runLink(run)),
      stream.problem?.status ? notice("bad", stream.problem.message) : facts(figures(transcript)),
      ...alerts(run, transcript),
    ]),
    pair("timeline", ({ run, transcript, ahead }) => waterfall(run, transcript, kept - ahead)),
    kept > 0 && fold("kept", { class: "kept", summary: `${plural(kept, "step")} kept from the original`, body: keptSteps }),
    ...Array.from({ length: Math.max(...sides.map(({ transcript, ahead }) => transcript.steps.length - ahead)) }, (_, i) =>
      pair(i, ({ run, transcript, ahead }) => transcript.steps.slice(ahead + i, ahead + i + 1).map((step) => stepCard(run, step, undefined, kept - ahead))),
    ),
    pair("outcome", ({ transcript }) => outcome(transcript)),
  ];
});
