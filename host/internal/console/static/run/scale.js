/** @import {Span} from "./transcript.js" */

/**
 * Places times between 0 and 1. A day's wait for a person would squeeze all work into a sliver, so a long
 * stretch in which nothing works is drawn shorter, and listed in `breaks`.
 * @param {Span[]} spans
 * @param {number} start
 * @param {number} end
 */
export function scale(spans, start, end) {
  const work = spans.filter((span) => span.kind !== "wait").sort((a, b) => a.start - b.start);
  /** @type {{from: number, to: number}[]} */
  const idle = [];
  let reached = start;
  for (const span of [...work, { start: end, end }]) {
    if (span.start > reached) idle.push({ from: reached, to: span.start });
    reached = Math.max(reached, span.end ?? end);
  }
  const worked = idle.reduce((left, { from, to }) => left - (to - from), end - start);
  const longest = Math.max(worked / 2, 1);
  const breaks = idle.filter(({ from, to }) => to - from > Math.max(longest, 2000));

  /** @param {number} time */
  const drawn = (time) =>
    breaks.reduce((at, { from, to }) => at - Math.max(0, Math.min(time, to) - from) * (1 - longest / (to - from)), time - start);
  const width = drawn(end) || 1;
  const position = (/** @type {number} */ time) => Math.min(1, Math.max(0, drawn(time) / width));

  /** @param {number} share */
  const timeAt = (share) => {
    let [early, late] = [start, end];
    while (late - early > 0.5) {
      const middle = (early + late) / 2;
      [early, late] = position(middle) < share ? [middle, late] : [early, middle];
    }
    return late;
  };
  return { position, timeAt, breaks };
}
