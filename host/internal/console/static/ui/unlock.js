import { token } from "../api/http.js";
import { keel } from "../api/keel.js";
import { link } from "../api/signin.js";
import { component, h } from "../lib/dom.js";
import { Action } from "./action.js";
import { field, notice } from "./parts.js";
import { code } from "./text.js";

/** Tells how to sign in, and takes a token from those who have no kctl. */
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
      h("h1", {}, "Sign in to Keel"),
      link.failure !== "" && notice("bad", link.failure),
      h("p", {}, "Run this in a terminal, and open the link that it prints:"),
      code("kctl console"),
      h("p.muted", {}, "This browser then stays signed in until you sign out."),
      field("Or give the runtime's HTTP token", h("input", { name: "token", type: "password", required: true, autocomplete: "current-password", mounted: (element) => element.focus() })),
      action.view(),
      action.button("button.primary", { acts: ["sign in"] }, "Sign in"),
    );
});
