import { token } from "../api/http.js";
import { keel } from "../api/keel.js";
import { component, h } from "../lib/dom.js";
import { Action } from "./action.js";
import { field } from "./parts.js";

/** Asks for the token of a runtime that has one. */
export const unlock = component("main.unlock", (/** @type {void} */ _) => {
  const action = new Action();
  const onsubmit = action.submit((field) => {
    const typed = field("token").trim();
    if (/[^!-~]/.test(typed)) throw new Error("A token is ASCII, with no spaces.");
    token.set(typed);
    return keel.agents();
  });
  return () =>
    h(
      "form.card.stack",
      { onsubmit },
      h("img", { src: "icon.svg", alt: "", width: 40, height: 40 }),
      h("h1", {}, "This Keel needs a token"),
      h("p.muted", {}, "It is the runtime's ", h("code", {}, "--http-token"), ". This tab keeps it until you close it."),
      field("Token", h("input", { name: "token", type: "password", required: true, autocomplete: "current-password", mounted: (element) => element.focus() })),
      action.view(),
      h("button.primary", {}, "Open the console"),
    );
});
