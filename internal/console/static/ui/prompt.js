// Writing and sending a prompt.

import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { component, h } from "../lib/dom.js";
import { go } from "../lib/router.js";
import { Action } from "./action.js";
import { dialog } from "./dialog.js";
import { field, loaded } from "./parts.js";

/** @import {Props} from "../lib/dom.js" */

export function randomName() {
  return [...crypto.getRandomValues(new Uint8Array(8))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Returns a way to prompt in which sending the same again, after an answer was lost, starts no second run. */
export function prompter() {
  let unsure = { text: "", id: "" };
  /** @type {(agent: string, session: string, text: string) => ReturnType<typeof keel.prompt>} */
  return async (agent, session, text) => {
    if (unsure.text !== text || !unsure.id) unsure = { text, id: randomName() };
    const ref = await keel.prompt(agent, { ...unsure, session: session || undefined });
    unsure = { text: "", id: "" };
    return ref;
  };
}

/**
 * Enter sends, and Shift+Enter breaks the line.
 * @param {Props} props
 */
export function promptBox(props) {
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    const box = /** @type {HTMLTextAreaElement} */ (event.target);
    if (box.value.trim()) box.form?.requestSubmit();
  };
  return h("textarea", { name: "text", required: true, dir: "auto", mounted: (element) => element.focus(), ...props, onkeydown });
}

export const promptDialog = component("div.contents", (/** @type {void} */ _, signal) => {
  const agents = poll(keel.agents, signal);
  const [action, prompt] = [new Action(), prompter()];
  const onsubmit = action.submit(async (field) => go(["runs", (await prompt(field("agent"), field("session"), field("text"))).run]));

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
        ),
        field("Prompt", promptBox({ rows: 5 })),
        action.view(),
        h("div.actions", {}, h("button.primary", { "aria-busy": String(action.busy) }, "Send")),
      ),
    ));
});
