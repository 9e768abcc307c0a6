import { asProblem, noAnswer, server } from "../api/http.js";
import { refresh } from "../api/poll.js";
import { h } from "../lib/dom.js";
import { redraw } from "../lib/frame.js";
import { notice } from "./parts.js";

/** @import {Child, Props} from "../lib/dom.js" */

/**
 * Something that the user asks of the server: one at a time, with its failure kept to show.
 * Only its own buttons start it, so that lib/presses.js guards every one.
 */
export class Action {
  busy = false;
  failure = "";

  /**
   * Returns a button that makes a request, or with none, submits its form.
   * @param {string} selector
   * @param {Props & {acts: string[], request?: () => Promise<unknown>}} props `acts` is a verb, and the ids of all that it is done to.
   * @param {Child[]} label
   */
  button(selector, { acts, request, ...props }, ...label) {
    const own = request && { type: "button", onclick: () => this.#run(request) };
    const state = { "data-acts": JSON.stringify(acts), "data-failed": this.failure !== "", "aria-busy": String(this.busy) };
    return h(selector, { ...props, ...own, ...state }, ...label);
  }

  /** @param {() => Promise<unknown>} request */
  async #run(request) {
    if (this.busy) return;
    [this.busy, this.failure] = [true, ""];
    redraw();
    try {
      await request();
    } catch (error) {
      this.failure = asProblem(error).message;
    }
    this.busy = false;
    refresh();
    redraw();
  }

  /**
   * Returns a form's onsubmit.
   * @param {(field: (name: string) => string, form: HTMLFormElement) => Promise<unknown>} request
   */
  submit(request) {
    return (/** @type {SubmitEvent} */ event) => {
      event.preventDefault();
      if (!event.submitter?.hasAttribute("data-acts")) return;
      const form = /** @type {HTMLFormElement} */ (event.currentTarget);
      const data = new FormData(form, event.submitter);
      this.#run(() => request((name) => String(data.get(name) ?? ""), form));
    };
  }

  view() {
    // That Keel gave no answer is stale once it has been back for long enough to read that.
    if (this.failure === noAnswer && !server.gone && Date.now() - server.lastGone > 4000) this.failure = "";
    return this.failure !== "" && notice("bad", this.failure);
  }
}
