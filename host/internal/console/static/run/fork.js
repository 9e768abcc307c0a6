import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { component, h } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { redraw } from "../lib/frame.js";
import { go } from "../lib/router.js";
import { Action } from "../ui/action.js";
import { dialog } from "../ui/dialog.js";
import { icon } from "../ui/icons.js";
import { field, notice } from "../ui/parts.js";
import { allResults } from "./kept.js";

/** @import {Result} from "./kept.js" */
/** @import {Transcript} from "./transcript.js" */

/** Asks what to change in a fork, makes it, and goes to the two runs side by side. */
export const forkDialog = component("div.contents", (/** @type {{run: string, step: number, transcript: Transcript}} */ { run, step, transcript }, signal) => {
  const preview = poll(() => keel.previewFork(run), signal);
  const action = new Action();
  /** @type {Map<string, string>} Only what was typed in counts, since a text area changes line endings. */
  const edited = new Map();
  /** @type {string | undefined} */
  let editedSystem;
  let typedModel = "";
  const valueOf = (/** @type {Event} */ event) => /** @type {HTMLTextAreaElement} */ (event.target).value;
  const onsubmit = action.submit(async (field) => {
    const changes = { model: field("model").trim() || undefined, system: editedSystem, results: Object.fromEntries(edited) };
    const ticked = { live: field("live") !== "" || undefined, recorded: field("recorded") !== "" || undefined };
    go(["runs", (await keel.fork(run, { at: step, ...changes, ...ticked })).run, "compare"]);
  });
  const result = (/** @type {Result} */ { id, name, output }) =>
    field(`Result of ${name}, in the last kept step`, h("textarea.mono", { rows: 3, oninput: (event) => edited.set(id, valueOf(event)) }, output));

  return () => {
    const kept = transcript.keptSteps + step - 1;
    const { model, system, models = [], problem } = preview.value ?? {};
    const before = transcript.steps[step - 1]?.model;
    const unnamed = typedModel.includes("/") && models.length > 0 && !models.includes(typedModel);
    const onModel = (/** @type {Event} */ event) => {
      typedModel = valueOf(event).trim();
      redraw();
    };
    return dialog(
      `Fork at step ${step}`,
      "medium",
      h(
        "form.stack",
        { onsubmit },
        h(
          "p.muted",
          {},
          `A new run in a new session keeps ${kept > 0 ? plural(kept, "step") : "the prompt"}, and goes on from there under today's config, with its tools and rules. `,
          "The original does not change.",
        ),
        problem && !typedModel && notice("warn", problem),
        field(
          "Model",
          h("input", { name: "model", list: "models", placeholder: model ?? "Today's", autocomplete: "off", autofocus: true, oninput: onModel }),
          h("datalist", { id: "models" }, models.map((name) => h("option", { key: name, value: name }))),
          !typedModel && model && before && model !== before && h("small.muted", {}, `The original used ${before}, and the fork will use ${model}.`),
          unnamed && h("small.muted", {}, "The config does not name this model, so only its provider can tell whether it exists."),
        ),
        field("System prompt", h("textarea", { name: "system", rows: 3, placeholder: system === undefined && "Today's", oninput: (event) => (editedSystem = valueOf(event)) }, system)),
        allResults(transcript)[kept - 1]?.map(result),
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
  };
});
