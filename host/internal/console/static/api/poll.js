import { redraw } from "../lib/frame.js";
import { shown, sleep } from "../lib/wait.js";
import { asProblem } from "./http.js";

/** @import {Problem} from "./http.js" */

/** @type {Set<() => void>} */
const sleepers = new Set();

/** Has every poll read again now, as after a change that the user made. */
export function refresh() {
  for (const wake of sleepers) wake();
}

/**
 * The last answer to a request, and when it was asked for. It stays while later ones fail.
 * @template T
 * @typedef {{value?: T, asked?: number, problem?: Problem}} Polled
 */

/**
 * Has a running poll read again, and returns a view of it that lacks what it had read before.
 * @template T
 * @param {Polled<T>} polled
 * @returns {Polled<T>}
 */
export function fromNow(polled) {
  const now = performance.now();
  refresh();
  return {
    get value() {
      return (polled.asked ?? 0) >= now ? polled.value : undefined;
    },
    get problem() {
      return polled.problem;
    },
  };
}

/**
 * Reads again and again while the tab is shown. Unlike a stream, this holds no connection.
 * @template T
 * @param {(last?: T) => Promise<T>} read
 * @param {AbortSignal} signal
 * @param {(value: T) => boolean} settled Whether the value can no longer change.
 * @param {number} pace The shortest pause, in milliseconds.
 * @returns {Polled<T>}
 */
export function poll(read, signal, settled = () => false, pace = 1500) {
  /** @type {Polled<T>} */
  const polled = {};
  (async () => {
    while (!signal.aborted && !(polled.value && settled(polled.value))) {
      const woken = new AbortController();
      const wake = () => woken.abort();
      sleepers.add(wake);
      const began = performance.now();
      try {
        [polled.value, polled.asked, polled.problem] = [await read(polled.value), began, undefined];
      } catch (error) {
        polled.problem = asProblem(error);
      }
      redraw();
      const pause = Math.max(pace, 4 * (performance.now() - began)); // However slow the answers, a poll takes a fifth of the time at most.
      await sleep(pause, AbortSignal.any([signal, woken.signal]));
      sleepers.delete(wake);
      await shown(signal);
    }
  })();
  return polled;
}
