// The frame around every page, and the choice of page.

import { server, token } from "../api/http.js";
import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { caller, may, readProfile, signOut } from "../api/signin.js";
import { component, h } from "../lib/dom.js";
import { redraw } from "../lib/frame.js";
import { href, refine, route } from "../lib/router.js";
import { approvalsPage } from "../pages/approvals.js";
import { backtestPage, backtestsPage } from "../pages/backtests.js";
import { chatPage } from "../pages/chat.js";
import { comparePage } from "../pages/compare.js";
import { deliveriesPage } from "../pages/deliveries.js";
import { keysPage } from "../pages/keys.js";
import { overviewPage } from "../pages/overview.js";
import { runPage } from "../pages/run.js";
import { runsPage } from "../pages/runs.js";
import { sessionsPage } from "../pages/sessions.js";
import { skillPage, skillsPage } from "../pages/skills.js";
import { triggersPage } from "../pages/triggers.js";
import { usagePage } from "../pages/usage.js";
import { Action } from "./action.js";
import { icon } from "./icons.js";
import { keysDialog } from "./keys.js";
import { empty, loaded, ownerName } from "./parts.js";
import { promptDialog } from "./prompt.js";
import { switchTheme } from "./theme.js";
import { unlock } from "./unlock.js";

/** @import {Permission} from "../api/signin.js" */
/** @import {Route} from "../lib/router.js" */
/** @import {Waiting} from "../pages/approvals.js" */
/** @import {Icon} from "./icons.js" */

/** @type {{name: string, icon: Icon, needs: Permission}[]} */
const sections = [
  { name: "overview", icon: "overview", needs: "read" },
  { name: "runs", icon: "runs", needs: "read" },
  { name: "approvals", icon: "approvals", needs: "read" },
  { name: "sessions", icon: "sessions", needs: "read" },
  { name: "usage", icon: "usage", needs: "read" },
  { name: "backtests", icon: "backtests", needs: "inspect" },
  { name: "skills", icon: "skills", needs: "administer" },
  { name: "triggers", icon: "triggers", needs: "administer" },
  { name: "deliveries", icon: "deliveries", needs: "administer" },
  { name: "keys", icon: "key", needs: "operate" },
];

/** @param {string} word */
const capital = (word) => word.charAt(0).toUpperCase() + word.slice(1);

export const shell = component("div.contents", (/** @type {void} */ _, signal) => {
  const profile = poll(readProfile, signal, undefined, 3000);
  return () => {
    if (server.locked) {
      document.title = "Sign in · Keel";
      return unlock("", token.get() !== "" && profile.problem?.status === 401 ? profile.problem.message : "");
    }
    // With another token every view starts anew, so that nothing stays of what the last one could read.
    if (caller().role !== "") return signedIn(token.get(), undefined);
    return h("div.content", {}, goneBanner(), h("main.page", {}, loaded({ problem: profile.problem }, () => false)));
  };
});

function goneBanner() {
  return h("div.gone", { role: "alert" }, server.gone && [icon("warn"), "Keel does not answer. What you see may be out of date, and catches up when it is back."]);
}

const signedIn = component("div.shell", (/** @type {void} */ _, signal) => {
  // Every page shows how many wait, so these polls are also what notices a server that is gone.
  const waiting = { approvals: poll(() => keel.approvals({}), signal), questions: poll(() => keel.questions({}), signal) };

  return () => {
    const { path, query } = route();
    const [section = "overview", ...rest] = path;
    const { approvals, questions } = waiting;
    const count = (approvals.value?.approvals.length ?? 0) + (questions.value?.calls.length ?? 0);
    const due = `${count || ""}${approvals.value?.next || questions.value?.next ? "+" : ""}`;
    document.title = `${due ? `(${due}) ` : ""}${[...rest.toReversed(), capital(section), "Keel"].join(" · ")}`;
    const shown = { path: [section, ...rest], query };
    const open = query.get("dialog");
    return [
      navigation("", { current: section, due }),
      h(
        "div.content",
        {},
        goneBanner(),
        // A new page gets a new element, and so starts at the top, with the focus.
        h("main", { key: href(shown.path), tabindex: -1, mounted: (main) => main.contains(document.activeElement) || main.focus() }, page(shown, waiting)),
      ),
      open === "prompt" && may("converse") && promptDialog("", undefined),
      open === "keys" && keysDialog(),
    ];
  };
});

/** On a phone, all but the current section and the approvals fold into a menu. `due` is how many calls wait, or "" for none. */
const navigation = component("nav", (/** @type {{current: string, due: string}} */ _) => {
  const action = new Action();
  let unfolded = false;
  const setMenu = (/** @type {boolean} */ open) => {
    unfolded = open;
    redraw();
  };

  return ({ current, due }) => {
    const { role, user } = caller();
    const link = (/** @type {typeof sections[number]} */ { name, icon: picture }) =>
      h(
        "a",
        { key: name, href: href([name]), class: name === "approvals" && "pinned", "aria-current": name === current && "page", onclick: () => setMenu(false) },
        icon(picture),
        h("span.label", {}, capital(name)),
        name === "approvals" && due !== "" && h("span.count", {}, due),
      );
    return [
      h("a.brand", { href: href(["overview"]), onclick: () => setMenu(false) }, h("img", { src: "icon.svg", alt: "" }), h("span.label", {}, "Keel")),
      h("button.quiet.menu", { "aria-label": "Menu", "aria-expanded": String(unfolded), onclick: () => setMenu(!unfolded) }, icon(unfolded ? "close" : "menu")),
      h("div.sections", {}, sections.filter(({ needs }) => may(needs)).map(link)),
      h(
        "div.nav-foot",
        {},
        user && h("p.who", { title: ownerName(caller()) }, icon("user"), h("bdi", {}, ownerName(caller())), h("span.chip", {}, role)),
        h("span.pulse", { class: server.gone && "off" }, h("span.label", {}, server.gone ? "Offline" : "Live")),
        h("button.quiet.wide-only", { title: "Keyboard shortcuts", onclick: () => refine({ dialog: "keys" }) }, icon("keys")),
        h("button.quiet", { title: "Light or dark", onclick: switchTheme }, icon("theme")),
        token.get() !== "" && action.button("button.quiet", { acts: ["sign out"], request: signOut, title: "Sign out" }, icon("leave")),
      ),
    ];
  };
});

/**
 * @param {Route} route
 * @param {Waiting} waiting
 */
function page({ path: [section, id, part], query }, waiting) {
  const home = h("a", { href: href(["overview"]) }, "Go to the overview");
  const needs = sections.find(({ name }) => name === section)?.needs;
  if (needs && !may(needs)) return empty("key", "Your key does not open this page", home);
  const cursor = query.get("cursor") ?? "";
  switch (section) {
    case "overview":
      return overviewPage("", { query, waiting });
    case "runs":
      if (!id) return runsPage("", query);
      return part === "compare" ? comparePage("", id) : runPage("", { id, query });
    case "approvals":
      return approvalsPage(`${query.get("only")} ${cursor}`, { waiting, query });
    case "sessions":
      return id && part ? chatPage(JSON.stringify([query.get("tenant"), query.get("user")]), { agent: id, session: part, query }) : sessionsPage("", { agent: id, query });
    case "usage":
      return usagePage("", query);
    case "backtests":
      return id ? backtestPage(cursor, { id, cursor }) : backtestsPage(cursor, cursor);
    case "skills":
      return id ? skillPage("", id) : skillsPage("", query);
    case "triggers":
      return triggersPage("", undefined);
    case "deliveries":
      return deliveriesPage("", query);
    case "keys":
      return keysPage("", query);
  }
  return empty("info", "There is no such page", home);
}
