// A run's model calls, tools and waits as bars on one time axis.

import { h } from "../lib/dom.js";
import { duration } from "../lib/format.js";
import { href } from "../lib/router.js";
import { icon } from "../ui/icons.js";
import { scale } from "./scale.js";

/** @import {Query} from "../lib/router.js" */
/** @import {Span, Transcript} from "./transcript.js" */

/** @typedef {{key: string, step?: number, label: string, spans: Span[], link: Query, unknown?: boolean}} Row */

const names = { model: "Model", compaction: "Compaction", tool: "Tool", agent: "Sub-agent", wait: "Waiting" };

/** @param {number} share */
const percent = (share) => `${(100 * share).toFixed(2)}%`;

/**
 * @param {Span[]} spans
 * @returns {string} The time from the first's start to the last's end, or to now.
 */
export function lasted(spans) {
  return spans[0] ? duration((spans.at(-1)?.end ?? Date.now()) - spans[0].start) : "";
}

/**
 * @param {string} run
 * @param {Transcript} transcript
 * @param {number} kept The steps before its first, if it is shown beside its original.
 */
export function waterfall(run, transcript, kept = 0) {
  const rows = transcript.steps.flatMap(/** @returns {Row[]} */ ({ number, model, spans, calls }) => [
    { key: `step ${number}`, step: kept + number, label: model || names.model, spans, link: { step: number } },
    ...calls.map((call) => ({
      key: call.call_id, label: call.name, spans: call.spans, link: { call: call.call_id }, unknown: call.result?.status === "unknown",
    })),
  ]);
  const spans = rows.flatMap((row) => row.spans);
  if (spans.length === 0) return false;
  const start = spans.reduce((first, span) => Math.min(first, span.start), transcript.start);
  const end = spans.reduce((last, span) => Math.max(last, span.end ?? span.start), transcript.end ?? Date.now());
  const { position, timeAt, breaks } = scale(spans, start, end);

  const bar = (/** @type {Span} */ span, /** @type {Row} */ row) =>
    h("span.bar", {
      class: [span.kind, !span.end && "open", span.failed && (row.unknown ? "unknown" : "failed")].filter(Boolean).join(" "),
      title: `${span.label}: ${lasted([span])}`,
      vars: { from: percent(position(span.start)), to: percent(position(span.end ?? end)) },
    });
  const cuts = breaks.map(({ from, to }) => h("span.cut", { title: `${duration(to - from)} of waiting, drawn shorter`, vars: { from: percent(position((from + to) / 2)) } }));
  const line = (/** @type {Row} */ row) =>
    h(
      "a.lane",
      { key: row.key, href: href(["runs", run], row.link), class: row.step ? "first" : row.unknown && "unknown" },
      h("span.lane-step", {}, row.step ? String(row.step) : ""),
      h("span.lane-name", {}, icon(row.unknown ? "warn" : row.step ? "model" : row.spans.at(-1)?.kind ?? "tool"), h("span", {}, row.label)),
      h("span.track", {}, row.spans.map((span) => bar(span, row)), cuts),
      h("span.lane-time", {}, lasted(row.spans)),
    );
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) => h("span", { vars: { from: percent(share) } }, share ? duration(timeAt(share) - start) : "0"));
  const legend = Object.entries(names).filter(([kind]) => spans.some((span) => span.kind === kind));

  return h(
    "section.card.waterfall",
    { "aria-label": "Timeline" },
    h("header", {}, h("h2", {}, "Timeline"), legend.map(([kind, name]) => h("span.legend", {}, h("span.bar", { class: kind }), name))),
    h("div.lanes", {}, h("div.lane.axis", { "aria-hidden": "true" }, h("span.ticks", {}, ticks)), rows.map(line)),
  );
}
