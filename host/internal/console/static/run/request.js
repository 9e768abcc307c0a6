import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { component, h } from "../lib/dom.js";
import { line } from "../lib/format.js";
import { redraw } from "../lib/frame.js";
import { fields, pretty } from "../lib/json.js";
import { dialog } from "../ui/dialog.js";
import { facts, fold, loaded } from "../ui/parts.js";
import { attachments, code, prose } from "../ui/text.js";

/** @import {Message, ModelRequest, Tool} from "../api/keel.js" */

/** What the model was sent in one step. */
export const requestDialog = component("div.contents", (/** @type {{run: string, step: number}} */ { run, step }, signal) => {
  const request = poll(() => keel.request(run, step), signal, () => true);
  let raw = false;
  const tab = (/** @type {string} */ name, /** @type {boolean} */ isRaw) =>
    h("button", { "aria-current": raw === isRaw && "true", onclick: () => ((raw = isRaw), redraw()) }, name);

  return () =>
    dialog(
      `Request of step ${step}`,
      "drawer",
      h("div.tabs", {}, tab("Messages", false), tab("JSON", true)),
      loaded(request, (value) => (raw ? code(pretty(value)) : readable(value))),
    );
});

/** @param {ModelRequest} request */
function readable({ model, system, messages, tools, ...settings }) {
  return [
    facts([["Model", model], ...fields(settings).map(/** @returns {[string, string]} */ ([name, value]) => [name, JSON.stringify(value)])]),
    ...system.map((text) => h("div.sent", {}, h("h4", {}, "system"), prose(text))),
    ...messages.map(message),
    tools.length > 0 && h("h4", {}, "Tools"),
    tools.length > 0 && h("div.calls", {}, tools.map(tool)),
  ];
}

/** @param {Message} message */
function message({ role, name, text, reasoning, tool_calls: calls = [], attachments: files }) {
  return h(
    "div.sent",
    { class: role },
    h("h4", {}, role, name && ` · ${name}`),
    reasoning && h("div.muted", {}, prose(reasoning)),
    role === "tool" ? code(text ?? "") : prose(text),
    calls.map((call) => code(`${call.name}(${call.raw_arguments ?? JSON.stringify(call.arguments)})`)),
    attachments(files),
  );
}

/** @param {Tool} tool */
function tool({ name, description = "", parameters }) {
  const summary = [h("b.mono", {}, name), h("span.brief", {}, line(description))];
  return fold(name, { class: "call", summary, body: () => [prose(description), code(pretty(parameters))] });
}
