import { h } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { href } from "../lib/router.js";
import { notice } from "../ui/parts.js";

/** @import {Call, Story} from "./story.js" */

/**
 * Points to the calls that need a person: those whose outcome is unknown, and those that wait for approval.
 * @param {string} run
 * @param {Story} story
 */
export function alerts(run, { calls }) {
  const links = (/** @type {Call[]} */ some) => some.map((call) => h("a.mono.spaced", { href: href(["runs", run], { call: call.call_id }) }, call.name));
  const unknown = calls.filter((call) => call.result?.status === "unknown");
  const waiting = calls.filter((call) => call.approval && !call.verdict && !call.result);
  return [
    unknown.length > 0 &&
      notice("alarm", h("b", {}, `${plural(unknown.length, "call")} with an unknown outcome. `), "Check whether it took effect:", links(unknown)),
    waiting.length > 0 && notice("warn", h("b", {}, "Waiting for approval:"), links(waiting)),
  ];
}
