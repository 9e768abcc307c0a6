import { token } from "../api/http.js";
import { link, readProfile } from "../api/signin.js";
import { component, h } from "../lib/dom.js";
import { Action } from "./action.js";
import { field, notice } from "./parts.js";
import { code } from "./text.js";

/** Takes a key or a token, and tells an operator how to get a link. Its input is why the stored one was refused, or "". */
export const unlock = component("main.unlock", (/** @type {string} */ _) => {
  const action = new Action();
  const onsubmit = action.submit((field) => {
    const typed = field("token").trim();
    if (/[^!-~]/.test(typed)) throw new Error("A key or a token is ASCII, with no spaces.");
    token.set(typed);
    return readProfile();
  });
  return (refusal) =>
    h(
      "form.card.stack",
      { onsubmit },
      h("img", { src: "icon.svg", alt: "", width: 40, height: 40 }),
      h("h1", {}, "Sign in to Keel"),
      link.failure !== "" && notice("bad", link.failure),
      field("Your key, or the runtime's HTTP token", h("input", { name: "token", type: "password", required: true, autocomplete: "current-password", mounted: (element) => element.focus() })),
      action.view() || (!action.busy && refusal !== "" && notice("warn", `You were signed out: ${refusal}`)),
      action.button("button.primary", { acts: ["sign in"] }, "Sign in"),
      h("p.muted", {}, "If you run Keel yourself, you can open the link that this command prints instead:"),
      code("kctl console"),
      h("p.muted", {}, "This browser stays signed in until you sign out."),
    );
});
