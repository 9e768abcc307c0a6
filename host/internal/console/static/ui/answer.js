import { keel } from "../api/keel.js";
import { may } from "../api/signin.js";
import { component, h } from "../lib/dom.js";
import { pretty } from "../lib/json.js";
import { Action } from "./action.js";
import { icon } from "./icons.js";
import { badge, when } from "./parts.js";
import { argumentList, code, spelled } from "./text.js";

/** @import {AnswerRequest} from "../api/events.js" */
/** @import {Child} from "../lib/dom.js" */

/** @typedef {{run: string, request: AnswerRequest, context?: Child, gone?: boolean}} Asked */

/** A call that waits for an answer: a question, or the result of a tool that runs elsewhere. */
export const answerCard = component("div.approval.answer", (/** @type {Asked} */ { run, request }) => {
  const action = new Action();
  const isQuestion = request.kind === "question";
  const call = request.call_id;
  let sent = "";
  const send = async (/** @type {{output: string} | {error: string}} */ answer) => {
    await keel.answer(run, { call_id: call, ...answer });
    sent = "error" in answer ? "declined" : "answered";
  };
  const submit = action.submit((field) => send(field("verb") === "decline" ? { error: field("output") || "declined" } : { output: field("output") }));
  const choice = (/** @type {string} */ output) => action.button("button", { acts: ["answer", run, call, output], request: () => send({ output }) }, spelled(output));

  return ({ context, gone }) => {
    const outcome = sent || (gone ? "no longer waiting" : "");
    const title = [h("span.mono", {}, spelled(request.name)), isQuestion ? " asks" : request.kind === "job" ? " waits for its job's result" : " waits for the client to run it"];
    const mayAnswer = may(isQuestion ? "answer" : request.kind === "client" ? "converse" : "operate");
    const isForm = Object.keys(request.schema?.properties ?? {}).length > 1;
    return h(
      "form",
      { onsubmit: submit, class: outcome && "answered", tabindex: -1, "data-item": true },
      h("header", {}, icon(isQuestion ? "sessions" : "wait"), h("h3", {}, title), h("span.context", {}, context)),
      isQuestion ? h("p.prose", { dir: "auto" }, spelled(request.question ?? "")) : argumentList({ arguments: request.arguments }),
      isForm && h("p.muted", {}, "Answer with a JSON object, by this schema:"),
      isForm && code(pretty(request.schema)),
      request.expires && h("p.muted", { class: outcome && "unseen" }, "Unless a result comes, the outcome is unknown ", when(request.expires), "."),
      !outcome && mayAnswer && request.options && h("div.options", {}, request.options.map(choice)),
      action.view(),
      outcome
        ? h("footer", { role: "status" }, badge(outcome))
        : mayAnswer && h(
            "footer",
            {},
            // Enter in a field presses the form's first button, and no answer should be given by accident.
            h("button", { disabled: true, hidden: true }),
            h("input", { name: "output", placeholder: isQuestion ? "Your answer" : "Its result", "aria-label": "Answer", autocomplete: "off" }),
            action.button("button", { acts: ["decline", run, call], name: "verb", value: "decline" }, icon("close"), isQuestion ? "Decline" : "Fail it"),
            action.button("button.primary", { acts: ["answer", run, call], name: "verb", value: "answer" }, icon("check"), "Answer"),
          ),
    );
  };
});
