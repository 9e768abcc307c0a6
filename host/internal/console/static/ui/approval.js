import { asProblem } from "../api/http.js";
import { keel } from "../api/keel.js";
import { caller, may } from "../api/signin.js";
import { component, h } from "../lib/dom.js";
import { redraw } from "../lib/frame.js";
import { Action } from "./action.js";
import { Correction } from "./correction.js";
import { icon } from "./icons.js";
import { badge, notice, when } from "./parts.js";
import { argumentList, spelled } from "./text.js";

/** @import {ApprovalRequest} from "../api/events.js" */
/** @import {Child} from "../lib/dom.js" */

/** @typedef {{run: string, request: ApprovalRequest, context?: Child, gone?: boolean}} Asked */

/** A call that waits for a person, with all that it will be given. The person may correct that. */
export const approvalCard = component("div.approval", (/** @type {Asked} */ { run, request }) => {
  const action = new Action();
  let verdict = "";
  /** @type {Correction | undefined} */
  let correction;
  const toggleCorrection = () => {
    correction = correction ? undefined : new Correction(request.arguments);
    redraw();
  };
  const answer = action.submit(async (field) => {
    const verb = field("verb") === "approve" ? "approve" : "deny";
    const body = { call_id: request.call_id, reason: field("reason"), arguments: verb === "approve" ? correction?.value() : undefined };
    await keel.control(run, verb, body);
    verdict = verb === "approve" ? "approved" : "denied";
    if (body.arguments === undefined) correction = undefined;
  });
  const controls = (/** @type {boolean} */ corrected) =>
    h(
      "footer",
      {},
      // Enter in a field presses the form's first button, and neither answer should be given by accident.
      h("button", { disabled: true, hidden: true }),
      h("input", { name: "reason", placeholder: "Reason (optional)", "aria-label": "Reason", autocomplete: "off" }),
      action.button("button", { acts: ["deny", run, request.call_id], name: "verb", value: "deny" }, icon("close"), "Deny"),
      action.button("button.primary", { acts: ["approve", run, request.call_id], name: "verb", value: "approve" }, icon("check"), corrected ? "Approve as corrected" : "Approve"),
    );

  return ({ context, gone }) => {
    const outcome = verdict || (gone ? "no longer waiting" : "");
    const mayAnswer = may("answer") && (caller().role !== "user" || Boolean(request.self));
    const open = mayAnswer && !outcome;
    const { corrected, mistake } = preview(open || verdict ? correction : undefined);
    return h(
      "form",
      { onsubmit: answer, class: outcome && "answered", tabindex: -1, "data-item": true },
      h("header", {}, icon("approvals"), h("h3", {}, h("span.mono", {}, spelled(request.name)), " needs approval"), h("span.context", {}, context)),
      argumentList(request),
      // It keeps its room once the call is answered, so that the cards below stay where they are.
      mayAnswer && h("button.quiet.correct", { type: "button", class: outcome && "unseen", onclick: toggleCorrection }, icon(correction ? "close" : "edit"), correction ? "Discard the correction" : "Correct the arguments"),
      open && correction?.view(),
      mistake && h("p.why", { role: "status" }, mistake),
      corrected !== undefined && [h("h4", {}, "As corrected"), argumentList({ arguments: corrected })],
      reason(request),
      request.void_on && h("p.muted", {}, `A matching event on ${request.void_on.events.map(({ event }) => event).join(" or ")} withdraws it.`),
      request.expires && h("p.muted", { class: outcome && "unseen" }, "Unless someone answers, it is denied ", when(request.expires), "."),
      action.view(),
      outcome && h("footer", { role: "status" }, badge(outcome)),
      open && controls(corrected !== undefined),
      !outcome && !mayAnswer && h("p.muted", {}, "It waits for an approver."),
    );
  };
});

/** @param {Correction | undefined} correction */
function preview(correction) {
  try {
    return { corrected: correction?.value() };
  } catch (error) {
    return { mistake: asProblem(error).message };
  }
}

/**
 * It stands out if Keel itself asks, whatever the agent's rules say.
 * @param {ApprovalRequest} request
 */
function reason({ reason, warnings }) {
  if (!reason) return false;
  const text = h("p.prose.reason", {}, h("b", {}, "Why it waits: "), spelled(reason));
  return warnings?.length ? notice("warn", text) : text;
}
