import { line } from "../lib/format.js";

/** @import {Run} from "../api/keel.js" */

/**
 * Names a run by its prompt. A trigger's prompts all begin alike, so its runs are named by their event.
 * @param {Run} run
 * @param {number} most
 */
export function runTitle({ input, trigger }, most) {
  if (!trigger) return line(input, most);
  // A list has only the start of a prompt, which may not be whole JSON.
  const [preamble = "", event = ""] = input.split(/\n+/, 2);
  const batch = /(\d+) in all/.exec(preamble)?.[1];
  const data = /"data":(.*?)\}?$/s.exec(event)?.[1] ?? /"time":"(.*?)"/.exec(event)?.[1] ?? event;
  return line(`${trigger}${batch ? `, a batch of ${batch}` : ""}: ${data}`, most);
}
