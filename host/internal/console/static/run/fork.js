import { keel } from "../api/keel.js";
import { component, h } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { go } from "../lib/router.js";
import { Action } from "../ui/action.js";
import { dialog } from "../ui/dialog.js";
import { icon } from "../ui/icons.js";
import { field, notice } from "../ui/parts.js";

/** @import {Call, Transcript} from "./transcript.js" */

/** Asks what to change in a fork, makes it, and goes to the two runs side by side. */
export const forkDialog = component("div.contents", (/** @type {{run: string, step: number, transcript: Transcript}} */ { run, step, transcript }) => {
  const action = new Action();
  /** @type {Map<string, string>} Only what was typed in counts, since a text area changes line endings. */
  const edited = new Map();
  const onsubmit = action.submit(async (field) => {
    const changes = { model: field("model").trim() || undefined, system: field("system") || undefined, results: Object.fromEntries(edited) };
    const ticked = { live: field("live") !== "" || undefined, recorded: field("recorded") !== "" || undefined };
    go(["runs", (await keel.fork(run, { at: step, ...changes, ...ticked })).run, "compare"]);
  });
  const result = (/** @type {Call} */ { call_id: id, name, result }) => {
    const oninput = (/** @type {Event} */ event) => edited.set(id, /** @type {HTMLTextAreaElement} */ (event.target).value);
    return result && field(`Result of ${name}, in step ${step - 1}`, h("textarea.mono", { rows: 3, oninput }, result.output));
  };

  return () =>
    dialog(
      `Fork at step ${step}`,
      "medium",
      h(
        "form.stack",
        { onsubmit },
        h("p.muted", {}, `A new run in a new session keeps ${step > 1 ? plural(step - 1, "step") : "the prompt"}, and goes on from there. The original does not change.`),
        field("Model", h("input", { name: "model", placeholder: transcript.steps[step - 1]?.model, autocomplete: "off", autofocus: true })),
        field("System prompt", h("textarea", { name: "system", rows: 3, placeholder: "As in the original" })),
        transcript.steps[step - 2]?.calls.map(result),
        notice("info", "The fork calls real tools from this step on. A call that is not idempotent waits for approval, which says whether the original made it."),
        h(
          "label.check",
          { "data-acts": "recorded" },
          h("input", { type: "checkbox", name: "recorded" }),
          h("span", {}, h("b", {}, "Recorded. "), "Answer each call that the original made from its log, and do not run it."),
        ),
        h(
          "label.check",
          { "data-acts": "live" },
          h("input", { type: "checkbox", name: "live" }),
          h("span", {}, h("b", {}, "Live. "), "Make those calls without that approval, even if the original made them already."),
        ),
        action.view(),
        h("div.actions", {}, action.button("button.primary", { acts: ["fork", run, String(step)] }, icon("fork"), "Fork")),
      ),
    );
});
