import { h } from "../lib/dom.js";
import { href, refine, route } from "../lib/router.js";
import { icon } from "./icons.js";

/** @import {Child, Props} from "../lib/dom.js" */
/** @import {Query} from "../lib/router.js" */

/**
 * A modal dialog. Its caller shows it while the address has its name as `dialog`, so it can be linked to.
 * @param {string} title
 * @param {"small" | "medium" | "drawer"} size
 * @param {Child[]} body
 */
export function dialog(title, size, ...body) {
  return h(
    "dialog",
    {
      class: size,
      "aria-label": title,
      mounted: (element) => /** @type {HTMLDialogElement} */ (element).showModal(),
      onclose: () => refine({ dialog: "" }),
      oninput: ({ currentTarget }) => /** @type {HTMLElement} */ (currentTarget).toggleAttribute("data-edited", true),
      onkeydown: keepEdits,
    },
    h("form.dialog-head", { method: "dialog" }, h("h2", {}, title), h("small.muted", {}, "Close to discard your changes"), h("button.quiet", { "aria-label": "Close" }, icon("close"))),
    h("div.dialog-body", {}, ...body),
  );
}

/**
 * Once something has been typed, Escape only goes to the button that closes the dialog.
 * @param {KeyboardEvent} event
 */
function keepEdits(event) {
  const element = /** @type {HTMLElement} */ (event.currentTarget);
  if (event.key !== "Escape" || event.isComposing || !element.hasAttribute("data-edited")) return;
  event.preventDefault();
  element.querySelector("button")?.focus();
}

/**
 * The attributes of a link that opens a dialog. On the dialog's own page it adds no entry to the history.
 * @param {string[]} path
 * @param {string} name
 * @param {Query} query
 * @returns {Props}
 */
export function dialogLink(path, name, query = {}) {
  const onclick = (/** @type {MouseEvent} */ event) => {
    if (href(route().path) !== href(path) || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    refine({ dialog: name });
  };
  return { href: href(path, { ...query, dialog: name }), onclick };
}
