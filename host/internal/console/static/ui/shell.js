// The frame around every page, and the choice of page.

import { server, token } from "../api/http.js";
import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { signOut } from "../api/signin.js";
import { component, h } from "../lib/dom.js";
import { href, refine, route } from "../lib/router.js";
import { approvalsPage } from "../pages/approvals.js";
import { chatPage } from "../pages/chat.js";
import { comparePage } from "../pages/compare.js";
import { runPage } from "../pages/run.js";
import { runsPage } from "../pages/runs.js";
import { sessionsPage } from "../pages/sessions.js";
import { skillPage, skillsPage } from "../pages/skills.js";
import { triggersPage } from "../pages/triggers.js";
import { Action } from "./action.js";
import { icon } from "./icons.js";
import { keysDialog } from "./keys.js";
import { empty } from "./parts.js";
import { promptDialog } from "./prompt.js";
import { switchTheme } from "./theme.js";
import { unlock } from "./unlock.js";

/** @import {ApprovalPage, UnansweredPage} from "../api/keel.js" */
/** @import {Polled} from "../api/poll.js" */
/** @import {Route} from "../lib/router.js" */

const sections = /** @type {const} */ (["runs", "approvals", "sessions", "skills", "triggers"]);

/** @param {string} word */
const capital = (word) => word.charAt(0).toUpperCase() + word.slice(1);

export const shell = component("div.contents", (/** @type {void} */ _, signal) => {
  // Every page shows how many wait, so this poll is also what notices a server that is gone.
  const approvals = poll(() => keel.approvals({}), signal);
  const questions = poll(() => keel.questions(), signal);
  const action = new Action();

  return () => {
    if (server.locked) {
      document.title = "Sign in · Keel";
      return unlock("", undefined);
    }
    const currentRoute = route();
    const [section = "runs", ...rest] = currentRoute.path;
    const count = (approvals.value?.approvals.length ?? 0) + (questions.value?.calls.length ?? 0);
    const waiting = `${count || ""}${approvals.value?.next || questions.value?.next ? "+" : ""}`;
    document.title = `${waiting ? `(${waiting}) ` : ""}${[...rest.reverse(), capital(section), "Keel"].join(" · ")}`;
    const open = currentRoute.query.get("dialog");
    return h(
      "div.shell",
      {},
      navigation(section, waiting, action),
      h(
        "div.content",
        {},
        h("div.gone", { role: "alert" }, server.gone && [icon("warn"), "Keel does not answer. What you see may be out of date, and catches up when it is back."]),
        // A new page gets a new element, and so starts at the top, with the focus.
        h("main", { key: href(currentRoute.path), tabindex: -1, mounted: (main) => main.contains(document.activeElement) || main.focus() }, page(currentRoute, approvals, questions)),
      ),
      open === "prompt" && promptDialog("", undefined),
      open === "keys" && keysDialog(),
    );
  };
});

/**
 * @param {string} current
 * @param {string} waiting How many, or "" for none.
 * @param {Action} action
 */
function navigation(current, waiting, action) {
  const link = (/** @type {typeof sections[number]} */ name) =>
    h(
      "a",
      { href: href([name]), "aria-current": name === current && "page" },
      icon(name),
      h("span.label", {}, capital(name)),
      name === "approvals" && waiting !== "" && h("span.count", {}, waiting),
    );
  return h(
    "nav",
    {},
    h("a.brand", { href: href(["runs"]) }, h("img", { src: "icon.svg", alt: "" }), h("span.label", {}, "Keel")),
    sections.map(link),
    h(
      "div.nav-foot",
      {},
      h("span.pulse", { class: server.gone && "off" }, h("span.label", {}, server.gone ? "Offline" : "Live")),
      h("button.quiet.wide-only", { title: "Keyboard shortcuts", onclick: () => refine({ dialog: "keys" }) }, icon("keys")),
      h("button.quiet", { title: "Light or dark", onclick: switchTheme }, icon("theme")),
      token.get() !== "" && action.button("button.quiet", { acts: ["sign out"], request: signOut, title: "Sign out" }, icon("leave")),
    ),
  );
}

/**
 * @param {Route} route
 * @param {Polled<ApprovalPage>} approvals
 * @param {Polled<UnansweredPage>} questions
 */
function page({ path: [section = "runs", id, part], query }, approvals, questions) {
  switch (section) {
    case "runs":
      if (!id) return runsPage("", query);
      return part === "compare" ? comparePage("", id) : runPage("", { id, query });
    case "approvals":
      return approvalsPage(query.get("cursor") ?? "", { first: approvals, questions, cursor: query.get("cursor") ?? "" });
    case "sessions":
      return id && part ? chatPage(JSON.stringify([query.get("tenant"), query.get("user")]), { agent: id, session: part, query }) : sessionsPage("", { agent: id, query });
    case "skills":
      return id ? skillPage("", id) : skillsPage("", query);
    case "triggers":
      return triggersPage("", undefined);
  }
  return empty("info", "There is no such page", h("a", { href: href(["runs"]) }, "Go to the runs"));
}
