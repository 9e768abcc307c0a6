import { redraw } from "../lib/frame.js";
import { parse } from "../lib/json.js";
import { sleep } from "../lib/wait.js";
import { asProblem, send } from "./http.js";
import { refresh } from "./poll.js";
import { inTurn } from "./turns.js";

/** @import {RunEvent} from "./events.js" */
/** @import {Problem} from "./http.js" */

/**
 * Hands over a run's events from its start to its end, each once, through restarts of the server.
 * It uses fetch because an EventSource cannot send a token.
 * @param {string} run
 * @param {(event: RunEvent) => void} take
 * @param {AbortSignal} signal
 */
export function follow(run, take, signal) {
  /** @type {{problem?: Problem}} */
  const state = {};
  let last = "";
  let ended = false;

  /** @type {Parameters<typeof inTurn<boolean>>[0]} It reports whether it only gave up its turn. */
  const read = async (turn, begun) => {
    try {
      const response = await send(`runs/${encodeURIComponent(run)}/events`, {
        signal: AbortSignal.any([signal, turn]),
        headers: last ? { "Last-Event-ID": last } : {},
      });
      begun();
      state.problem = undefined;
      for await (const data of messages(response)) {
        const event = /** @type {RunEvent} */ (parse(data));
        take(event);
        [last, ended] = [event.sequence, event.type === "run.ended"];
        redraw();
      }
    } catch (error) {
      if (!turn.aborted) state.problem = asProblem(error);
    }
    return turn.aborted;
  };

  (async () => {
    while (!signal.aborted && !ended) {
      if (!(await inTurn(read)) && !ended) await sleep(state.problem?.status === 404 ? 10_000 : 1000, signal);
    }
    if (ended) refresh();
  })();
  return state;
}

/**
 * Yields the data of server-sent events as Keel writes them, on one line each.
 * @param {Response} response
 */
async function* messages({ body }) {
  const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; (piece = await reader?.read()) && !piece.done; ) {
    const lines = piece.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop() ?? "";
    for (const line of lines) if (line.startsWith("data:")) yield line.slice("data:".length);
  }
}
