import { cost, duration, tokens } from "../lib/format.js";

/** @import {Child} from "../lib/dom.js" */
/** @import {Transcript} from "./transcript.js" */

/**
 * What a run has taken so far.
 * @param {Transcript} transcript
 * @returns {[string, Child][]}
 */
export function figures({ prompt, steps, start, end, usage }) {
  if (!prompt) return [];
  return [
    ["Model", steps.at(-1)?.model ?? prompt.model],
    ["Duration", duration((end ?? Date.now()) - start)],
    ["Tokens", tokens(usage)],
    ["Cost", cost(usage)],
  ];
}
