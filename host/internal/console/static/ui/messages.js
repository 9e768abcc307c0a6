import { may } from "../api/signin.js";
import { h } from "../lib/dom.js";
import { line } from "../lib/format.js";
import { indented } from "../lib/json.js";
import { icon } from "./icons.js";
import { answerText } from "./markdown.js";
import { badge, fold, notice } from "./parts.js";
import { argumentLine, argumentList, attachments, code, prose } from "./text.js";

/** @import {ToolCall} from "../api/events.js" */
/** @import {Message} from "../api/keel.js" */

/**
 * A conversation, with each result under its call.
 * @param {Message[]} messages
 */
export function conversation(messages) {
  return messages.map((message, key) => {
    if (message.role === "user") return userMessage(key, message);
    if (message.role === "tool") return false;
    const calls = message.tool_calls?.map((call, n) => pastCall(call, messages[key + 1 + n]));
    return h("div.reply", { key }, reasoning(message.reasoning), answerText(message.text), calls && h("div.calls", {}, calls));
  });
}

/**
 * @param {string | number} key
 * @param {Pick<Message, "text" | "attachments" | "internal">} message
 */
export function userMessage(key, message) {
  return h("div.bubble", { key, class: message.internal && "internal" }, prose(message.text), attachments(message.attachments));
}

/**
 * @param {string | undefined} text
 * @param {boolean} streaming
 */
export function reasoning(text, streaming = false) {
  if (!text) return false;
  const summary = [h("span", {}, "Reasoning"), h("span.brief", {}, line(text))];
  return fold("reasoning", { class: "reasoning", summary, open: streaming, body: () => prose(text, streaming) });
}

/**
 * @param {ToolCall} call
 * @param {Message | undefined} result
 */
function pastCall(call, result) {
  // An older message says only that its call was not ok. It may have had its effect all the same.
  const status = result?.failed && (result.status ?? "not ok");
  const isUnknown = status === "unknown";
  return fold(call.call_id, {
    class: isUnknown ? "call unknown" : "call",
    open: isUnknown || status === "not ok",
    summary: [icon("tool"), h("b.mono", {}, call.name), h("span.brief.mono", {}, argumentLine(call)), status && badge(status)],
    body: () => [isUnknown && unknownOutcome(), h("h4", {}, "Arguments"), argumentList(call), ...(may("inspect") ? [h("h4", {}, "Result"), code(indented(result?.text ?? ""))] : [])],
  });
}

export function unknownOutcome() {
  return notice("alarm", "This call began, and nobody saw it end. It may or may not have had its effect, and Keel did not make it again.");
}
