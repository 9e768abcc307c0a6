import { h } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { href } from "../lib/router.js";
import { notice } from "../ui/parts.js";
import { prose } from "../ui/text.js";

/** @import {Call, Transcript} from "./transcript.js" */

/**
 * Tells what needs a person: a failure, calls whose outcome is unknown, and calls that wait for approval or for an answer.
 * @param {string} run
 * @param {Transcript} transcript
 */
export function alerts(run, transcript) {
  const calls = callsUnder(run, transcript);
  const links = (/** @type {typeof calls} */ some) =>
    some.flatMap(({ run: owner, call }) => [
      h("a.mono.spaced", { href: href(["runs", owner], { call: call.call_id }) }, call.name),
      owner !== run && " (in a sub-agent)",
    ]);
  const joined = transcript.prompt?.joined;
  const unknown = calls.filter(({ call }) => call.result?.status === "unknown");
  const keptUnknown = transcript.kept.filter(({ status }) => status === "unknown").map(({ name }) => name);
  const waiting = calls.filter(({ call }) => call.approval && !call.verdict && !call.result);
  const asking = calls.filter(({ call }) => call.request?.kind === "question" && !call.answer && !call.result);
  return [
    joined && notice("info", "This prompt joined a run under way, which has the steps:", h("a.mono.spaced", { href: href(["runs", joined]) }, joined)),
    failure(transcript),
    unknown.length > 0 &&
      notice("alarm", h("b", {}, `${plural(unknown.length, "call")} with an unknown outcome. `), "Check whether it took effect:", links(unknown)),
    keptUnknown.length > 0 &&
      notice("alarm", h("b", {}, `${plural(keptUnknown.length, "kept call")} with an unknown outcome. `), `Check whether it took effect: ${keptUnknown.join(", ")}`),
    waiting.length > 0 && notice("warn", h("b", {}, "Waiting for approval:"), links(waiting)),
    asking.length > 0 && notice("warn", h("b", {}, "Waiting for an answer:"), links(asking)),
  ];
}

/**
 * @param {string} run
 * @param {Transcript} transcript
 * @returns {{run: string, call: Call}[]} Its own calls, and those of its sub-agents at any depth.
 */
function callsUnder(run, transcript) {
  return transcript.calls.flatMap((call) => [{ run, call }, ...(call.child && call.childTranscript ? callsUnder(call.child, call.childTranscript) : [])]);
}

/** @param {Transcript} transcript */
export function failure({ ending }) {
  if (ending?.error) return notice("bad", h("b", {}, `Error from the ${ending.error.source}`), prose(ending.error.message));
  if (ending?.status === "max_steps") return notice("bad", "The run reached its agent's max_steps.");
  if (ending?.quota) return notice("bad", `The ${ending.quota.per}'s quota of ${ending.spent} for the ${ending.quota.period} was used up.`);
  return ending?.status === "over_budget" && notice("bad", `The run spent its budget of ${ending.spent}.`);
}
