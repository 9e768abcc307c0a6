import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { may } from "../api/signin.js";
import { component, h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { randomName } from "../lib/random.js";
import { go, href } from "../lib/router.js";
import { pager, search } from "../ui/filters.js";
import { icon } from "../ui/icons.js";
import { empty, heading, loaded, ownerName, runLink, table, when } from "../ui/parts.js";

/** @import {SessionInfo} from "../api/keel.js" */

export const sessionsPage = component("div.page.stack", (/** @type {{agent?: string, query: URLSearchParams}} */ _, signal) => {
  const agents = poll(keel.agents, signal);
  return ({ agent: named, query }) => {
    const all = agents.value?.agents ?? [];
    const agent = named ?? (all.find(({ name }) => name === "default") ?? all[0])?.name;
    const cursor = query.get("cursor") ?? "";
    const part = query.get("search") ?? "";
    const tabs = all.map(({ name }) => h("a", { key: name, href: href(["sessions", name]), "aria-current": name === agent && "true" }, name));
    return [
      heading("Sessions", agent && newChat(agent)),
      h("div.tabs", {}, tabs),
      agent && h("div.filters", {}, search("search", "Session name", query)),
      agent ? list(`${agent} ${cursor} ${part}`, { agent, cursor, part }) : loaded(agents, () => empty("sessions", "No agent is running", h("p", {}, "Start a runtime with the agents role."))),
    ];
  };
});

/** @param {string} agent */
function newChat(agent) {
  return may("converse") && h("button.primary", { onclick: () => go(["sessions", agent, `chat-${randomName().slice(0, 8)}`]) }, icon("plus"), "New chat");
}

const list = component("div", (/** @type {{agent: string, cursor: string, part: string}} */ { agent, cursor, part }, signal) => {
  const page = poll(() => keel.sessions(agent, { cursor, search: part }), signal);
  return () =>
    loaded(page, ({ sessions, next }) => [
      sessions.length > 0
        ? table(["Session.main", "Active run.extra", "Turns.number.labelled", "Updated.number"], sessions.map(row))
        : part
          ? empty("sessions", "No session matches", h("a", { href: href(["sessions", agent]) }, "Clear the search"))
          : empty("sessions", `${agent} has no sessions yet`, h("p", {}, "A session is a conversation: its prompts run in order, and each sees those before it."), newChat(agent)),
      pager(cursor, next),
    ]);
});

/** @param {SessionInfo} info */
function row({ agent, session, tenant, user, turn_count: turns, active_run: active, updated }) {
  const link = h("a.row-link", { href: href(["sessions", agent, session], { tenant, user }), "data-item": true }, h("bdi", {}, session));
  const owner = ownerName({ tenant, user });
  return { key: JSON.stringify([tenant, user, session]), cells: [h("div.line", {}, link, owner && h("bdi.muted", {}, owner)), active && runLink(active), count(turns), updated && when(updated)] };
}
