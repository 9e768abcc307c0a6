// What a fork or a retry keeps of the runs before it.

import { plural } from "../lib/format.js";
import { conversation } from "../ui/messages.js";
import { fold } from "../ui/parts.js";

/** @import {Transcript} from "./transcript.js" */

/** @typedef {{id: string, name: string, output: string, status: string}} Result */

/** @param {Transcript} transcript */
export function keptView({ kept, keptSteps }) {
  const summary = `${plural(keptSteps, "step")} kept from the original`;
  return kept.length > 0 && fold("kept", { class: "kept", summary, body: () => conversation(kept), open: kept.some(({ status }) => status === "unknown") });
}

/**
 * The results of the kept calls, step by step.
 * @param {Transcript} transcript
 */
export function keptResults({ kept }) {
  /** @type {Result[][]} */
  const steps = [];
  for (const { role, call_id: id = "", name = "", text = "", failed, status } of kept) {
    if (role === "assistant") steps.push([]);
    if (role === "tool") steps.at(-1)?.push({ id, name, output: text, status: status ?? (failed ? "not ok" : "ok") });
  }
  return steps;
}

/**
 * The results of all the calls that a run's model has been told of, step by step, the kept ones first.
 * @param {Transcript} transcript
 * @returns {Result[][]}
 */
export function allResults(transcript) {
  const own = transcript.steps.map(({ calls }) =>
    calls.flatMap(({ call_id: id, name, result }) => (result ? [{ id, name, output: result.output, status: result.status }] : [])),
  );
  return [...keptResults(transcript), ...own];
}
