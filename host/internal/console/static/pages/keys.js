// The keys to the HTTP API that the operator who is signed in may manage.

import { admin } from "../api/admin.js";
import { token } from "../api/http.js";
import { poll } from "../api/poll.js";
import { caller } from "../api/signin.js";
import { component, h } from "../lib/dom.js";
import { redraw } from "../lib/frame.js";
import { refine } from "../lib/router.js";
import { Action } from "../ui/action.js";
import { dialog } from "../ui/dialog.js";
import { pager, search } from "../ui/filters.js";
import { icon } from "../ui/icons.js";
import { badge, empty, field, heading, loaded, notice, ownerName, table, when } from "../ui/parts.js";
import { code } from "../ui/text.js";

/** @import {Key} from "../api/admin.js" */

/** @typedef {{name: string, key: string}} Secret */

const roles = [
  ["user", "User: prompts agents, and reads its own runs"],
  ["viewer", "Viewer: reads its tenant's runs"],
  ["approver", "Approver: reads, approves and answers"],
  ["operator", "Operator: does everything in its tenant"],
];
const pageSize = 100;

export const keysPage = component("div.page.stack", (/** @type {URLSearchParams} */ _, signal) => {
  const polled = poll(admin.keys, signal, undefined, 5000);
  /** @type {Secret[]} They are nowhere but here, and so go with the page. */
  let secrets = [];
  const added = (/** @type {Secret} */ secret) => secrets.push(secret);
  const dismiss = (/** @type {Secret} */ secret) => {
    secrets = secrets.filter((other) => other !== secret);
    redraw();
  };

  return (query) => {
    const words = query.get("search")?.toLowerCase() ?? "";
    const from = Number(query.get("cursor")) || 0;
    const open = query.get("dialog") ?? "";
    const toRevoke = polled.value?.keys.find(({ name, revoked }) => open === `revoke-${name}` && !revoked);
    return [
      heading("Keys", h("button.primary", { onclick: () => refine({ dialog: "add" }) }, icon("plus"), "Add a key")),
      h("div.contents", {}, secrets.map((secret) => secretCard(secret.key, { secret, dismiss }))),
      loaded(polled, ({ keys }) => {
        if (keys.length === 0) return empty("key", "No keys yet", h("p", {}, "A key lets a person or a backend use the HTTP API and this console, in one role."));
        const matching = keys.filter(({ name, tenant }) => ownerName({ tenant, user: name }).toLowerCase().includes(words));
        const columns = ["State.status", "Name.main", "Role", "Tenant.name", "Agents.name.extra", "Expiry.number", "Made.number.extra", ".number"];
        return [
          h("div.filters", {}, search("search", "Name or tenant", query)),
          matching.length > 0 ? table(columns, matching.slice(from, from + pageSize).map(row)) : empty("key", "No key matches"),
          pager(from, from + pageSize < matching.length ? String(from + pageSize) : undefined),
        ];
      }),
      open === "add" && (token.get() === "" ? firstKeyDialog() : addDialog("", added)),
      toRevoke && revokeDialog(toRevoke.name, toRevoke),
    ];
  };
});

/** @param {Key} key */
function row({ name, role, tenant, agents, for_users: forUsers, expires, created, revoked }) {
  const expired = expires && Date.parse(expires) < Date.now();
  const title = h("div.line", {}, h("bdi.brief.name", {}, name), forUsers && h("span.chip", {}, "for users"), name === caller().user && h("span.chip.accent", {}, "you"));
  const revoke = !revoked && h("button.quiet", { "aria-label": `Revoke ${name}`, onclick: () => refine({ dialog: `revoke-${name}` }) }, "Revoke");
  const scope = tenant ? h("bdi", {}, tenant) : h("span.muted", {}, role === "operator" ? "All tenants" : "No tenant");
  const reach = agents ? h("span", { title: agents.join(", ") }, agents.join(", ")) : h("span.muted", {}, "All");
  return { key: name, cells: [badge(revoked ? "revoked" : expired ? "expired" : "active"), title, role, scope, reach, !revoked && (expires ? [expired ? "ended " : "ends ", when(expires)] : "no expiry"), when(created), revoke] };
}

/** The first key closes a runtime that was started with --open, which would sign this page out with the key still on it. */
function firstKeyDialog() {
  const why = "This runtime lets in everyone on its machine, until it has a key. So make an operator's key in a terminal first, and sign in with that:";
  return dialog("Add a key", "medium", h("p", {}, why), code("kctl keys add NAME --role operator"));
}

const addDialog = component("div.contents", (/** @type {(secret: Secret) => void} */ added) => {
  const action = new Action();
  const onsubmit = action.submit(async (field) => {
    const agents = field("agents").split(",").map((pattern) => pattern.trim()).filter(Boolean);
    const secret = await admin.addKey({
      name: field("name").trim(), role: field("role"), tenant: field("tenant").trim() || undefined, agents: agents.length > 0 ? agents : undefined,
      for_users: field("for_users") !== "", expires_in: field("expires_in").trim() || undefined,
    });
    added(secret);
    refine({ dialog: "" });
  });
  const text = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

  return () => {
    const own = caller();
    return dialog("Add a key", "medium", h(
      "form.stack",
      { onsubmit },
      field("Name", h("input", { ...text, name: "name", required: true, maxlength: 128, mounted: (element) => element.focus() })),
      h("p.caption", {}, "The name is the key's user. A name that was used before in its tenant has that user's sessions."),
      field("Role", h("select", { name: "role" }, roles.map(([value, label]) => h("option", { key: value, value }, label)))),
      h(
        "div.row",
        {},
        field("Tenant", h("input", { ...text, name: "tenant", value: own.tenant, readonly: Boolean(own.tenant), placeholder: "None" })),
        field("Expires in", h("input", { ...text, name: "expires_in", placeholder: own.expires ? "When yours does" : "Never, or 90d" })),
      ),
      field("Agents", h("input", { ...text, name: "agents", placeholder: own.agents?.join(", ") ?? "All, or support-*, billing" })),
      h("label.check", {}, h("input", { type: "checkbox", name: "for_users" }), h("span", {}, h("b", {}, "For a backend. "), "It can speak for any user of its tenant, so keep it on a server.")),
      action.view(),
      h("div.actions", {}, action.button("button.primary", { acts: ["add key"] }, "Add")),
    ));
  };
});

const secretCard = component("section.card.secret.stack", (/** @type {{secret: Secret, dismiss: (secret: Secret) => void}} */ { secret, dismiss }) => {
  let outcome = "";
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(secret.key);
      outcome = "Copied.";
    } catch {
      outcome = "This browser does not let the page copy. Select the key, and copy it."; // As on plain HTTP to another machine.
    }
    redraw();
  };
  return () => [
    h("h2", {}, "The key of ", h("bdi", {}, secret.name)),
    h("p", {}, "Copy it now. Keel stores only its hash, so it cannot be shown again."),
    h("pre.code", {}, secret.key),
    h(
      "div.actions",
      {},
      h("span.muted", { role: "status" }, outcome),
      h("button.primary", { onclick: copy, mounted: (element) => element.scrollIntoView({ block: "center" }) }, "Copy"),
      h("button", { onclick: () => dismiss(secret) }, "Done"),
    ),
  ];
});

const revokeDialog = component("div.contents", (/** @type {Key} */ { name }) => {
  const action = new Action();
  const request = async () => {
    await admin.revokeKey(name);
    refine({ dialog: "" });
  };
  return () =>
    dialog(
      "Revoke this key?",
      "small",
      h("p.prose", {}, h("b", {}, name), " stops working within 2 seconds, and cannot be restored. Its runs go on."),
      name === caller().user && notice("warn", "You are signed in with this key."),
      action.view(),
      h("div.actions", {}, action.button("button.danger", { acts: ["revoke", name], request }, "Revoke")),
    );
});
