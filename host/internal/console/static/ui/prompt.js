// Writing and sending a prompt.

import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { may } from "../api/signin.js";
import { component, h } from "../lib/dom.js";
import { go } from "../lib/router.js";
import { Action } from "./action.js";
import { dialog } from "./dialog.js";
import { field, loaded } from "./parts.js";

/** @import {Props} from "../lib/dom.js" */

/**
 * Enter sends, and Shift+Enter breaks the line.
 * @param {Props} props
 */
export function promptBox(props) {
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    const box = /** @type {HTMLTextAreaElement} */ (event.target);
    const send = box.form?.querySelector("button:not([type=button])");
    if (box.value.trim() && send instanceof HTMLElement) send.click();
  };
  return h("textarea", { name: "text", required: true, dir: "auto", mounted: (element) => element.focus(), ...props, onkeydown });
}

export const promptDialog = component("div.contents", (/** @type {void} */ _, signal) => {
  const agents = poll(keel.agents, signal);
  const action = new Action();
  const onsubmit = action.submit(async (field) => {
    const { run } = await keel.prompt(field("agent"), field("session"), field("text"), { model: field("model").trim() || undefined });
    go(["runs", run]);
  });

  return () =>
    dialog("New run", "medium", loaded(agents, ({ agents }) =>
      h(
        "form.stack",
        { onsubmit },
        h(
          "div.row",
          {},
          field("Agent", h("select", { name: "agent", required: true }, agents.map(({ name }) => h("option", { key: name, value: name, selected: name === "default" }, name)))),
          field("Session", h("input", { name: "session", placeholder: "A new one", autocomplete: "off" })),
          may("operate") && field("Model", h("input", { name: "model", placeholder: "The agent's", autocomplete: "off" })),
        ),
        field("Prompt", promptBox({ rows: 5 })),
        action.view(),
        // If the chosen agent goes, the browser chooses another.
        h("div.actions", {}, action.button("button.primary", { acts: ["prompt", ...agents.map(({ name }) => name)] }, "Send")),
      ),
    ));
});
