import { keel } from "../api/keel.js";
import { component, h } from "../lib/dom.js";
import { Action } from "./action.js";
import { icon } from "./icons.js";
import { badge, notice, when } from "./parts.js";
import { argumentList, spelled } from "./text.js";

/** @import {ApprovalRequest} from "../api/events.js" */
/** @import {Child} from "../lib/dom.js" */

/** @typedef {{run: string, request: ApprovalRequest, context?: Child, gone?: boolean}} Asked */

/** A call that waits for a person, with all that it will be given. */
export const approvalCard = component("div.approval", (/** @type {Asked} */ { run, request }) => {
  const action = new Action();
  let verdict = "";
  const answer = action.submit(async (field) => {
    const verb = field("verb") === "approve" ? "approve" : "deny";
    await keel.control(run, verb, { call_id: request.call_id, reason: field("reason") });
    verdict = verb === "approve" ? "approved" : "denied";
  });

  return ({ context, gone }) => {
    const outcome = verdict || (gone ? "no longer waiting" : "");
    return h(
      "form",
      { onsubmit: answer, class: outcome && "answered", tabindex: -1, "data-item": true },
      h("header", {}, icon("approvals"), h("h3", {}, h("span.mono", {}, spelled(request.name)), " needs approval"), h("span.context", {}, context)),
      argumentList(request),
      reason(request),
      request.void_on && h("p.muted", {}, `A matching event on ${request.void_on.events.map(({ event }) => event).join(" or ")} withdraws it.`),
      request.expires && h("p.muted", { class: outcome && "unseen" }, "Unless someone answers, it is denied ", when(request.expires), "."),
      action.view(),
      outcome
        ? h("footer", { role: "status" }, badge(outcome))
        : h(
            "footer",
            {},
            // Enter in a field presses the form's first button, and neither answer should be given by accident.
            h("button", { disabled: true, hidden: true }),
            h("input", { name: "reason", placeholder: "Reason (optional)", "aria-label": "Reason", autocomplete: "off" }),
            action.button("button", { acts: ["deny", run, request.call_id], name: "verb", value: "deny" }, icon("close"), "Deny"),
            action.button("button.primary", { acts: ["approve", run, request.call_id], name: "verb", value: "approve" }, icon("check"), "Approve"),
          ),
    );
  };
});

/**
 * It stands out if Keel itself asks, whatever the agent's rules say.
 * @param {ApprovalRequest} request
 */
function reason({ reason, warnings }) {
  if (!reason) return false;
  const text = h("p.prose.reason", {}, h("b", {}, "Why it waits: "), spelled(reason));
  return warnings?.length ? notice("warn", text) : text;
}
