// One session: its history, the run in progress, and a box to write in.

import { asProblem } from "../api/http.js";
import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { caller as signedIn, may } from "../api/signin.js";
import { component, h } from "../lib/dom.js";
import { redraw } from "../lib/frame.js";
import { fields, pretty } from "../lib/json.js";
import { href } from "../lib/router.js";
import { turnsOf, turnView } from "../run/turns.js";
import { Action } from "../ui/action.js";
import { dialog, dialogLink } from "../ui/dialog.js";
import { draft } from "../ui/draft.js";
import { icon } from "../ui/icons.js";
import { empty, heading, loaded, ownerName } from "../ui/parts.js";
import { promptBox } from "../ui/prompt.js";
import { code } from "../ui/text.js";

/** @import {Owner, Session} from "../api/keel.js" */
/** @import {Props} from "../lib/dom.js" */
/** @import {Turn} from "../run/turns.js" */

/** @typedef {Session & {shown: Turn[]}} Chat */

/** How many more turns are shown at a time. */
const pageSize = 50;

/**
 * The history is read every time, since a restore, an import or a delete changes it with no run.
 * @param {string} agent
 * @param {string} session
 * @param {Owner} owner With no names, it is whoever is signed in.
 * @returns {Promise<Chat>}
 */
async function read(agent, session, owner) {
  const listed = await keel.runs({ agent, session, ...owner, limit: 100 });
  /** @type {Session} */
  const history = await keel.session(agent, session, owner).catch((error) => {
    if (asProblem(error).status !== 404) throw error;
    return { ...owner, turns: [], messages: [] };
  });
  // The list may have other callers' sessions of this name.
  const runs = listed.runs.filter(({ caller }) => caller?.tenant === history.tenant && caller?.user === history.user);
  return { ...history, shown: turnsOf(history, runs) };
}

export const chatPage = component("div.chat", (/** @type {{agent: string, session: string, query: URLSearchParams}} */ { agent, session, query: opened }, signal) => {
  const owner = { tenant: opened.get("tenant") || undefined, user: opened.get("user") || undefined };
  // Only an operator may state a caller, and nobody need state themselves.
  const isOwn = owner.tenant === signedIn().tenant && owner.user === signedIn().user;
  const caller = isOwn ? "" : ownerName(owner);
  const chat = poll(() => read(agent, session, owner), signal);
  const unsent = draft(JSON.stringify([agent, session, owner]));
  const action = new Action();
  const onsubmit = action.submit(async (field, form) => {
    await keel.prompt(agent, session, field("text"), { caller: caller ? owner : undefined });
    // What was typed while the prompt was on its way stays.
    const box = /** @type {HTMLTextAreaElement} */ (form.elements.namedItem("text"));
    if (box.value.startsWith(field("text"))) box.value = box.value.slice(field("text").length);
    unsent.set(box.value);
    form.parentElement?.querySelector(".thread")?.scrollTo({ top: 0 }); // It is reversed, so this is its end.
  });
  /** @type {Props} */
  const keepsDraft = {
    oninput: ({ target }) => unsent.set(/** @type {HTMLTextAreaElement} */ (target).value),
    mounted(box) {
      /** @type {HTMLTextAreaElement} */ (box).value = unsent.get();
      box.focus();
    },
  };
  /** @type {number | undefined} The first turn that is shown. */
  let from;

  const thread = (/** @type {Chat} */ { shown }) => {
    if (shown.length === 0) return empty("sessions", `Say something to ${agent}`, h("p", {}, "The session begins with your first prompt."));
    const first = (from = Math.min(from ?? Infinity, Math.max(0, shown.length - pageSize)));
    return h(
      "div.stack",
      {},
      first > 0 && h("button", { onclick: () => ((from = Math.max(0, first - pageSize)), redraw()) }, "Show earlier messages"),
      shown.slice(first).map((turn) => turnView(turn.run, turn)),
    );
  };

  return ({ query }) => {
    const { active_run: active, state } = chat.value ?? {};
    const sessionPath = ["sessions", agent, session];
    return [
      h("p.crumbs", {}, h("a", { href: href(["sessions"]) }, "Sessions"), h("a", { href: href(["sessions", agent]) }, agent)),
      heading(
        [h("bdi", {}, session), caller && h("bdi.muted", {}, caller)],
        fields(state).length > 0 && h("a.button", dialogLink(sessionPath, "state", owner), "State"),
        h("a.button", { href: href(["runs"], { agent, session, ...owner }) }, icon("runs"), "Runs"),
      ),
      h("div.thread", { tabindex: 0, role: "region", "aria-label": "Messages" }, loaded(chat, thread)),
      action.view(),
      may("converse") && h(
        "form.composer",
        { onsubmit },
        promptBox({ rows: 1, placeholder: caller ? `Message ${agent} as ${caller}` : `Message ${agent}`, "aria-label": "Prompt", "data-search": true, ...keepsDraft }),
        active && action.button("button.danger", { acts: ["cancel", active], request: () => keel.control(active, "cancel") }, icon("stop"), "Stop"),
        action.button("button.primary", { acts: ["prompt", agent, session] }, "Send"),
      ),
      query.get("dialog") === "state" && dialog("Session state", "medium", code(pretty(state))),
    ];
  };
});
