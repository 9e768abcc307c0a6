import { h } from "../lib/dom.js";
import { refine } from "../lib/router.js";
import { icon } from "./icons.js";

/** @import {Child} from "../lib/dom.js" */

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
    },
    h("form.dialog-head", { method: "dialog" }, h("h2", {}, title), h("button.quiet", { "aria-label": "Close" }, icon("close"))),
    h("div.dialog-body", {}, ...body),
  );
}
