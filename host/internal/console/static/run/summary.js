import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";

/** @import {Run} from "../api/keel.js" */
/** @import {Transcript} from "./transcript.js" */

/** How long a summary lasts with no new event, in milliseconds. A run may have been erased meanwhile. */
const lifetime = 5000;

/**
 * Keeps the server's summary of a run in step with its transcript. A page shows the status from
 * there, and works out none of its own, so that it agrees with the list.
 * @param {string} run
 * @param {Transcript} transcript
 * @param {AbortSignal} signal
 */
export function liveSummary(run, transcript, signal) {
  let read = { events: 0, time: 0 };
  const next = async (/** @type {Run | undefined} */ last) => {
    const now = { events: transcript.log.length, time: performance.now() };
    if (last && now.events > 0 && now.events === read.events && now.time - read.time < lifetime) return last;
    const summary = await keel.run(run);
    read = now;
    return summary;
  };
  return poll(next, signal, undefined, 400);
}
