import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { component, h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { href } from "../lib/router.js";
import { Action } from "../ui/action.js";
import { badge, empty, heading, loaded, table, when } from "../ui/parts.js";
import { code } from "../ui/text.js";
import { problemNotice } from "./skills.js";

/** @import {Trigger} from "../api/keel.js" */

const columns = ["Status.status", "Trigger.main", "Agent.name.extra", "Lag.number.labelled", "Fired.number.labelled", "Filtered.number.extra", "Errors.number.labelled", ".button-cell"];

export const triggersPage = component("div.page.stack", (/** @type {void} */ _, signal) => {
  const polled = poll(keel.triggers, signal);
  // A skill that cannot be read may have a trigger, which is then missing here or out of date.
  const problems = poll(keel.skillProblems, signal, undefined, 5000);
  const action = new Action();
  return () => [
    heading("Triggers"),
    action.view(),
    h("div.stack.problems", {}, problems.value?.map(problemNotice)),
    loaded(polled, ({ triggers }) => {
      if (triggers.length > 0) return table(columns, triggers.map((trigger) => row(trigger, action)));
      const example = "trigger: {type: event, event: shop.payments.failed}";
      return empty("triggers", "No triggers yet", h("p", {}, "A trigger starts runs from your own events, or on a schedule. Add one to a skill's front matter:"), code(example));
    }),
  ];
});

/**
 * @param {Trigger} trigger
 * @param {Action} action
 */
function row(trigger, action) {
  const { id, paused, waiting = 0, batches = 0 } = trigger;
  const next = trigger.next_tick ?? trigger.next_batch;
  const batched = batches > 0 && ` · ${count(waiting)} waiting in ${count(batches)} ${batches === 1 ? "batch" : "batches"}`;
  const isSkill = trigger.type !== "wait_on";
  const trouble = trigger.problem ?? trigger.last_error;
  const about = [
    h("div.line", {}, isSkill ? h("a.row-link", { href: href(["skills", id]), "data-item": true }, id) : "wait_for_event", isSkill && h("a", { href: href(["runs"], { trigger: id }), "aria-label": `Runs of ${id}` }, "Runs")),
    h("div.muted", {}, h("span.mono", {}, trigger.subject ?? trigger.cron), batched, next && !paused && [" · next ", when(next)]),
    trouble && h("div.why", {}, trouble),
  ];
  const verb = paused ? "resume" : "pause";
  return {
    key: id,
    cells: [
      badge(trigger.problem ? "error" : paused ? "paused" : trigger.running ? "active" : "stopped"),
      about,
      trigger.agent,
      ...[trigger.lag, trigger.fired, trigger.filtered, trigger.errors].map(count),
      action.button("button", { acts: [verb, id], request: () => keel.setTrigger(id, verb) }, paused ? "Resume" : "Pause"),
    ],
  };
}
