// The turns of a chat: those of the session's history, and the prompts that have not added one.

import { component, h } from "../lib/dom.js";
import { conversation, userMessage } from "../ui/messages.js";
import { runLink } from "../ui/parts.js";
import { thumbs } from "../ui/scores.js";
import { failure } from "./alerts.js";
import { liveTranscript, outcome, stepBody } from "./steps.js";

/** @import {Message, Run, Session} from "../api/keel.js" */

/** @typedef {{run: string, status: string, time: number, messages: Message[]}} Turn */

/**
 * Returns a chat's turns in order. A prompt that was refused, or stopped before its first step, is in no
 * history, so it comes from the list of runs.
 * @param {Session} session
 * @param {Run[]} runs The session's latest, read before it was.
 * @returns {Turn[]}
 */
export function turnsOf(session, runs) {
  let from = 0;
  const turns = session.turns.map(({ run, status, input, started, message_count: count }) => {
    from += count;
    return { run, status, time: Date.parse(started), messages: count > 0 ? session.messages.slice(from - count, from) : [{ role: "user", text: input }] };
  });
  const retried = runs.flatMap(({ origin }) => (origin?.kind === "retry" ? [origin.run] : []));
  const covered = new Set([...turns.map(({ run }) => run), ...retried]);
  for (const { run, status, input, time, ended, steps, joined } of runs.toReversed()) {
    // One that has ended after a step, and is not in the history, was undone by a restore or a branch.
    const undone = ended && (steps > 0 || status === "completed") && run !== session.active_run;
    if (covered.has(run) || joined || undone) continue;
    const waits = status === "queued" && steps === 0 && run !== session.active_run;
    const turn = { run, status, time: waits ? Infinity : Date.parse(time), messages: [{ role: "user", text: input }] };
    const later = turns.findIndex((other) => other.time > turn.time);
    turns.splice(later < 0 ? turns.length : later, 0, turn);
  }
  const { active_run: active } = session;
  if (active && !turns.some(({ run }) => run === active)) turns.push({ run: active, status: "running", time: Infinity, messages: [] });
  return turns;
}

/**
 * A turn that had completed when it was first shown comes from the history. Any other comes from its run's
 * events, which say why it failed, and keeps its elements when it ends, and so what is selected or open.
 */
export const turnView = component("div.turn", (/** @type {Turn} */ first, signal) => {
  /** @type {ReturnType<typeof liveTranscript> | undefined} */
  let live;
  return ({ run, status, time, messages }) => {
    if (status === "queued" && time === Infinity) return h("div.queued", { title: "Queued" }, conversation(messages));
    if (first.status !== "completed") live ??= liveTranscript(run, signal);
    const transcript = live?.transcript;
    if (!transcript?.prompt) {
      const erased = live?.stream.problem?.status === 404;
      return h("div.stack", {}, conversation(messages), status === "completed" ? thumbs(run, run) : erased && ending(run, status));
    }
    return h(
      "div.stack",
      { key: "live" },
      userMessage("prompt", { text: transcript.prompt.input, attachments: transcript.prompt.attachments }),
      conversation(transcript.kept),
      transcript.steps.map((step) => stepBody(run, step)),
      outcome(transcript),
      failure(transcript),
      transcript.ending && (transcript.ending.status === "completed" ? thumbs(run, run) : ending(run, transcript.ending.status)),
    );
  };
});

/**
 * @param {string} run
 * @param {string} status
 */
function ending(run, status) {
  return h("p.muted.ending", {}, runLink(run), ` ended as ${status.replaceAll("_", " ")}`);
}
