// A fork or a retry beside the run that it came from, step by step.

import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { component, h } from "../lib/dom.js";
import { line } from "../lib/format.js";
import { href } from "../lib/router.js";
import { figures } from "../run/figures.js";
import { liveStory, outcome, stepCard } from "../run/steps.js";
import { waterfall } from "../run/waterfall.js";
import { badge, empty, facts, fold, heading, loaded, notice, runLink } from "../ui/parts.js";

/** @import {Child} from "../lib/dom.js" */

export const comparePage = component("div.page.full", (/** @type {string} */ id, signal) => {
  const summary = poll(() => keel.run(id), signal, (run) => Boolean(run.origin) || run.status !== "queued");
  return () =>
    loaded(summary, ({ origin, input, status }) => [
      h("p.crumbs", {}, h("a", { href: href(["runs"]) }, "Runs"), runLink(id), h("span", {}, "Compare")),
      heading(h("bdi", {}, line(input, 120))),
      origin
        ? sideBySide("", { original: origin.run, fork: id, at: origin.step ?? 1 })
        : status !== "queued" && empty("compare", "This run has no original", h("p", {}, "Fork it at one of its steps, and the two are shown here.")),
    ]);
});

const sideBySide = component("div.stack", (/** @type {{original: string, fork: string, at: number}} */ { original, fork, at }, signal) => {
  const sides = [
    { name: "Original", run: original, ...liveStory(original, signal) },
    { name: `Fork, from step ${at}`, run: fork, ...liveStory(fork, signal) },
  ];
  /** @type {(key: string | number, view: (side: typeof sides[number]) => Child) => ReturnType<typeof h>} */
  const pair = (key, view) => h("div.pair", { key }, sides.map((side) => h("div.stack", { "data-side": side.name }, view(side))));
  const stepPair = (/** @type {number} */ number) =>
    pair(number, ({ run, story }) => story.steps.filter((step) => step.number === number).map((step) => stepCard(run, step)));

  return () => {
    const steps = Array.from({ length: Math.max(...sides.map(({ story }) => story.steps.at(-1)?.number ?? 0)) }, (_, i) => i + 1);
    const kept = steps.slice(0, at - 1);
    return [
      pair("head", ({ name, run, story, stream }) => [
        h("h2.side", {}, name, badge(story.status), runLink(run)),
        stream.problem?.status ? notice("bad", stream.problem.message) : facts(figures(story)),
      ]),
      pair("timeline", ({ run, story }) => waterfall(run, story)),
      kept.length > 0 &&
        fold("kept", { class: "kept", summary: at === 2 ? "Step 1 was kept" : `Steps 1 to ${at - 1} were kept`, body: () => kept.map(stepPair) }),
      ...steps.slice(at - 1).map(stepPair),
      pair("outcome", ({ story }) => outcome(story)),
    ];
  };
});
