import { h } from "../lib/dom.js";
import { duration, line } from "../lib/format.js";
import { pretty } from "../lib/json.js";
import { fold } from "../ui/parts.js";
import { code } from "../ui/text.js";

/** @import {RunEvent} from "../api/events.js" */
/** @import {Transcript} from "./transcript.js" */

/** @type {WeakMap<RunEvent, string>} An event may hold megabytes, too much to encode for every frame. */
const briefs = new WeakMap();

/**
 * A run's events as they are stored.
 * @param {Transcript} transcript
 */
export function eventLog({ log, start }) {
  const row = (/** @type {RunEvent} */ event) => {
    if (!briefs.has(event)) briefs.set(event, line(JSON.stringify(event.data)));
    const summary = [
      h("span.figures.sequence", {}, String(Number(event.sequence))),
      h("b.mono.type", {}, event.type),
      h("span.brief.mono", {}, briefs.get(event)),
      h("span.figures", {}, `+${duration(Date.parse(event.time) - start)}`),
    ];
    return fold(event.sequence, { class: "call", summary, body: () => code(pretty(event)) });
  };
  return h("div.calls.log", {}, log.map(row));
}
