// A run shown step by step: what the model said, and what its calls did.

import { follow } from "../api/follow.js";
import { may } from "../api/signin.js";
import { h } from "../lib/dom.js";
import { cost, tokens } from "../lib/format.js";
import { indented, pretty } from "../lib/json.js";
import { href } from "../lib/router.js";
import { answerCard } from "../ui/answer.js";
import { approvalCard } from "../ui/approval.js";
import { dialogLink } from "../ui/dialog.js";
import { icon } from "../ui/icons.js";
import { answerText } from "../ui/markdown.js";
import { reasoning, unknownOutcome } from "../ui/messages.js";
import { badge, fold, notice, panel, runLink } from "../ui/parts.js";
import { argumentLine, argumentList, attachments, code, prose, spelled } from "../ui/text.js";
import { failure } from "./alerts.js";
import { Transcript } from "./transcript.js";
import { lasted } from "./waterfall.js";

/** @import {CallDraft, RunEvent} from "../api/events.js" */
/** @import {Tag} from "../lib/dom.js" */
/** @import {Call, Note, Step} from "./transcript.js" */

/**
 * Returns a run's transcript, with its sub-agents', which grows until the run or the signal ends.
 * @param {string} run
 * @param {AbortSignal} signal
 * @returns {{transcript: Transcript, stream: ReturnType<typeof follow>}}
 */
export function liveTranscript(run, signal) {
  const transcript = new Transcript();
  /** @param {RunEvent} event */
  const take = (event) => {
    transcript.add(event);
    const child = event.type === "tool.call" && event.data.child_run;
    const call = child && transcript.calls.find((call) => call.child === child);
    if (child && call) call.childTranscript ??= liveTranscript(child, signal).transcript;
  };
  return { transcript, stream: follow(run, take, signal) };
}

/**
 * @param {string} run
 * @param {Step} step
 * @param {string} [openCall]
 * @param {number} kept Beside its original, a fork's steps are numbered on from those that it kept.
 */
export function stepCard(run, step, openCall, kept = 0) {
  const link = (/** @type {string} */ dialog) => dialogLink(["runs", run], `${dialog}-${step.number}`);
  const figures = [kept > 0 && `its own step ${step.number}`, step.model, lasted(step.spans), step.usage && tokens(step.usage), step.usage?.dollars && cost(step.usage)];
  return h(
    "section.card.step",
    { key: step.number, tabindex: -1, "data-item": true, "data-anchor": `${run} step ${step.number}` },
    h(
      "header",
      {},
      h("h3", {}, h("a", { href: href(["runs", run], { step: step.number }) }, `Step ${kept + step.number}`)),
      h("span.figures", {}, figures.filter(Boolean).join(" · ")),
      may("inspect") && h("a.button.quiet", { ...link("request"), title: "What the model was sent" }, icon("request"), "Request"),
      may("operate") && h("a.button.quiet", { ...link("fork"), title: "Make this step anew, in a new run" }, icon("fork"), "Fork"),
    ),
    stepBody(run, step, openCall),
  );
}

/**
 * @param {string} run
 * @param {Step} step
 * @param {string} [openCall]
 */
export function stepBody(run, step, openCall) {
  const streaming = !step.answered && !step.ended && step.spans.at(-1)?.kind === "model";
  const drafts = streaming ? [...step.drafts.values()] : [];
  const thinking = streaming && drafts.length === 0 && !step.text && step.reasoning !== "";
  return h(
    "div.reply",
    { key: step.number },
    notes(step.before),
    reasoning(step.reasoning, thinking),
    answerText(step.text, streaming && !thinking && drafts.length === 0),
    prose(step.remark),
    drafts.length > 0 && h("div.calls", {}, drafts.map(draftView)),
    step.ended && !step.text && step.calls.length === 0 && h("p.muted", {}, "No answer"),
    step.calls.length > 0 && h("div.calls", {}, step.calls.map((call) => callView(run, call, call.call_id === openCall))),
    notes(step.notes),
  );
}

/**
 * Shows the end of a call that the model is still writing, with its line breaks.
 * @param {CallDraft} draft
 */
function draftView({ index, name, arguments: written }) {
  const lines = written.replace(/\\(.)/g, (escape, char) => (char === "n" ? "\n" : char === '"' ? char : escape)).split("\n");
  const summary = [icon("tool"), h("b.mono", {}, spelled(name)), h("span.brief", {}, "being written")];
  return h("div.draft", { key: `draft ${index}` }, fold("", { class: "call", summary, body: () => h("pre.code", {}, spelled(lines.slice(-12).join("\n"))), open: true }));
}

/** @param {Note[]} all */
function notes(all) {
  return all.map(({ tone, text, detail }) => notice(tone, detail ? fold("", { summary: text, body: () => prose(detail) }) : text));
}

/**
 * What follows a run's last step.
 * @param {Transcript} transcript
 */
export function outcome({ ending, notes: last, hookAnswer }) {
  return [...notes(last), hookAnswer !== "" && panel("Answer", answerText(hookAnswer)), ending?.result !== undefined && panel("Result", code(pretty(ending.result)))];
}

/**
 * @param {string} run
 * @param {Call} call
 * @param {boolean} linked Whether the address names the call.
 * @returns {Tag}
 */
function callView(run, call, linked) {
  const { result, approval, verdict, child, childTranscript } = call;
  const anchor = { key: call.call_id, tabindex: -1, "data-anchor": `${run} call ${call.call_id}` };
  if (approval && !verdict && !result) return h("div", anchor, approvalCard("", { run, request: approval }));
  // A tool may ask again, and each question gets a card of its own.
  const asking = call.request && !call.answer && !result && answerCard(String(call.spans.length), { run, request: call.request });
  if (asking && call.request?.kind !== "job") return h("div", anchor, asking);

  const kind = call.spans.at(-1)?.kind ?? "tool";
  const status = result?.status ?? (kind === "wait" ? "waiting" : "running");
  const summary = [icon(kind), h("b.mono", {}, call.name), h("span.brief.mono", {}, argumentLine(call)), h("span.figures", {}, lasted(call.spans)), badge(status)];
  const body = () => [
    status === "unknown" && unknownOutcome(),
    result?.withdrawn && notice("warn", "Its approval was withdrawn by void_on before it could start."),
    verdict?.correction && approval && h("h4", {}, "Arguments that were asked for"),
    verdict?.correction && approval && argumentList(approval),
    h("h4", {}, verdict?.correction ? "Arguments, as a person corrected them" : call.rewritten ? "Arguments, as middleware rewrote them" : "Arguments"),
    argumentList(call),
    verdict && h("p.muted", {}, `${verdict.approved ? "Approved" : "Denied"}${verdict.by && ` by ${verdict.by}`}${verdict.reason && `: ${verdict.reason}`}`),
    asking,
    call.answer?.by && h("p.muted", {}, `Answered by ${call.answer.by}`),
    child && h("h4", {}, "Sub-agent ", runLink(child)),
    child && childTranscript && childRun(child, childTranscript),
    result && may("inspect") && h("h4", {}, "Result"),
    result && may("inspect") && code(indented(result.output)),
    attachments(result?.attachments),
  ];
  const open = linked || status === "unknown" || status === "error" || Boolean(child && !result);
  return h("div", anchor, fold("", { class: `call ${status === "unknown" ? status : ""}`, summary, body, open }));
}

/**
 * @param {string} run
 * @param {Transcript} transcript
 * @returns {Tag}
 */
function childRun(run, transcript) {
  const content = transcript.prompt ? [...transcript.steps.map((step) => stepCard(run, step)), ...outcome(transcript), failure(transcript)] : h("p.loading", {}, "Loading…");
  return h("div.child.stack", { key: run }, content);
}
