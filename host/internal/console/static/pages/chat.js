// One session: its history, the run in progress, and a box to write in.

import { asProblem } from "../api/http.js";
import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { component, h } from "../lib/dom.js";
import { redraw } from "../lib/frame.js";
import { fields, pretty } from "../lib/json.js";
import { href } from "../lib/router.js";
import { failure } from "../run/alerts.js";
import { liveTranscript, outcome, stepBody } from "../run/steps.js";
import { Action } from "../ui/action.js";
import { dialog } from "../ui/dialog.js";
import { icon } from "../ui/icons.js";
import { conversation, userMessage } from "../ui/messages.js";
import { empty, heading, loaded, notice, ownerName, runLink } from "../ui/parts.js";
import { promptBox } from "../ui/prompt.js";
import { code } from "../ui/text.js";

/** @import {Owner, Run, Session} from "../api/keel.js" */

/** @typedef {Session & {runs: Run[]}} Chat */

const pageSize = 100;

/**
 * @param {string} agent
 * @param {string} session
 * @param {Owner} owner With no names, it is whoever is signed in.
 * @param {Chat | undefined} last
 * @returns {Promise<Chat>}
 */
async function read(agent, session, owner, last) {
  const listed = await keel.runs({ agent, session, ...owner, limit: 20 });
  // The list may have other callers' sessions of this name.
  const runsOf = (/** @type {Owner} */ { tenant, user }) => listed.runs.filter(({ caller }) => caller?.tenant === tenant && caller?.user === user);
  // A history can be long, so it is read again only if a run may have added to it.
  if (last && last.runs.length > 0 && !last.active_run && JSON.stringify(runsOf(last)) === JSON.stringify(last.runs)) return last;
  /** @type {Session} */
  const history = await keel.session(agent, session, owner).catch((error) => {
    if (asProblem(error).status !== 404) throw error;
    return { ...owner, turns: [], messages: [] };
  });
  return { ...history, runs: runsOf(history) };
}

export const chatPage = component("div.chat", (/** @type {{agent: string, session: string, query: URLSearchParams}} */ { agent, session, query: opened }, signal) => {
  const owner = { tenant: opened.get("tenant") || undefined, user: opened.get("user") || undefined };
  const caller = ownerName(owner);
  const chat = poll((/** @type {Chat | undefined} */ last) => read(agent, session, owner, last), signal);
  const action = new Action();
  const onsubmit = action.submit(async (field, form) => {
    await keel.prompt(agent, session, field("text"), caller ? owner : undefined);
    // What was typed while the prompt was on its way stays.
    const box = /** @type {HTMLTextAreaElement} */ (form.elements.namedItem("text"));
    if (box.value.startsWith(field("text"))) box.value = box.value.slice(field("text").length);
  });
  /** @type {Session | undefined} As the page found it. Later turns stay as they streamed, which keeps what is selected or open. */
  let found;
  let from = 0;

  const thread = (/** @type {Chat} */ now) => {
    const { turns, runs, active_run: active } = now;
    if (!found || found.turns.some(({ run }, i) => run !== turns[i]?.run)) [found, from] = [now, Math.max(0, now.messages.length - pageSize)];
    const { messages } = found;
    const later = new Set([...turns.slice(found.turns.length).map(({ run }) => run), ...(active ? [active] : [])]);
    const queued = runs.filter((run) => run.status === "queued" && !later.has(run.run)).reverse();
    const failed = !active && runs[0]?.ended && runs[0].status !== "completed" && !later.has(runs[0].run) && runs[0];
    if (messages.length + runs.length + later.size === 0) return empty("sessions", `Say something to ${agent}`, h("p", {}, "The session begins with your first prompt."));
    return h(
      "div.stack",
      {},
      from > 0 && h("button", { onclick: () => ((from = Math.max(0, from - pageSize)), redraw()) }, "Show earlier messages"),
      conversation(messages, from),
      [...later].map((run) => liveTurn(run, run)),
      failed && notice("bad", runLink(failed.run), ` ended as ${failed.status}`, failed.error && `: ${failed.error.message}`),
      queued.map((run) => h("div.queued", { key: run.run, title: "Queued" }, userMessage("", { text: run.input }))),
    );
  };

  return ({ query }) => {
    const { active_run: active, state } = chat.value ?? {};
    const sessionPath = ["sessions", agent, session];
    return [
      h("p.crumbs", {}, h("a", { href: href(["sessions"]) }, "Sessions"), h("a", { href: href(["sessions", agent]) }, agent)),
      heading(
        [h("bdi", {}, session), caller && h("bdi.muted", {}, caller)],
        fields(state).length > 0 && h("a.button", { href: href(sessionPath, { ...owner, dialog: "state" }) }, "State"),
        h("a.button", { href: href(["runs"], { agent, session, ...owner }) }, icon("runs"), "Runs"),
      ),
      h("div.thread", { tabindex: 0, "aria-label": "Messages" }, loaded(chat, thread)),
      action.view(),
      h(
        "form.composer",
        { onsubmit },
        promptBox({ rows: 1, placeholder: caller ? `Message ${agent} as ${caller}` : `Message ${agent}`, "aria-label": "Prompt", "data-search": true }),
        active && action.button("button.danger", { acts: ["cancel", active], request: () => keel.control(active, "cancel") }, icon("stop"), "Stop"),
        action.button("button.primary", { acts: ["prompt", agent, session] }, "Send"),
      ),
      query.get("dialog") === "state" && dialog("Session state", "medium", code(pretty(state))),
    ];
  };
});

const liveTurn = component("div", (/** @type {string} */ run, signal) => {
  const { transcript } = liveTranscript(run, signal);
  return () => h(
    "div.stack",
    {},
    transcript.prompt && userMessage("prompt", { text: transcript.prompt.input, attachments: transcript.prompt.attachments }),
    conversation(transcript.prompt?.origin?.messages ?? [], 0),
    transcript.steps.map((step) => stepBody(run, step)),
    outcome(transcript),
    failure(transcript),
  );
});
