import { asProblem } from "../api/http.js";
import { refresh } from "../api/poll.js";
import { redraw } from "../lib/frame.js";
import { notice } from "./parts.js";

/** Something that the user asks of the server: one at a time, with its failure kept to show. */
export class Action {
  busy = false;
  failure = "";

  /** @param {() => Promise<unknown>} request */
  async run(request) {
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
      const form = /** @type {HTMLFormElement} */ (event.currentTarget);
      const data = new FormData(form, event.submitter);
      this.run(() => request((name) => String(data.get(name) ?? ""), form));
    };
  }

  view() {
    return this.failure !== "" && notice("bad", this.failure);
  }
}
