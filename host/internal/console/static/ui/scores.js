// Seeing and giving the scores of a run.

import { asProblem } from "../api/http.js";
import { poll } from "../api/poll.js";
import { reports } from "../api/reports.js";
import { caller, may } from "../api/signin.js";
import { component, h } from "../lib/dom.js";
import { Action } from "./action.js";
import { icon } from "./icons.js";
import { field, fold, notice, when } from "./parts.js";

/** @import {Polled} from "../api/poll.js" */
/** @import {Score} from "../api/reports.js" */

/** The score that the thumbs give: 1 for up, and 0 for down. */
const thumbScore = "helpful";

/** @type {(value: number) => string} */
export const scoreValue = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, maximumFractionDigits: 2, roundingPriority: "morePrecision" }).format;

/** @param {Score} score */
function isMine({ caller: giver, by }) {
  const { tenant, user } = caller();
  return user ? giver?.user === user && giver.tenant === tenant : !giver?.user && by === "console";
}

/**
 * @param {string} run
 * @param {Polled<{scores: Score[]}>} polled
 * @param {Action} action
 */
function thumbButtons(run, polled, action) {
  const mine = polled.value?.scores.find((score) => score.name === thumbScore && isMine(score));
  const thumb = (/** @type {number} */ value, /** @type {string} */ label) => {
    const request = async () => {
      await reports.score(run, { name: thumbScore, value, note: mine?.value === value ? mine.note : undefined });
      polled.value = await reports.scores(run);
    };
    const props = { acts: ["score", run, label], request, title: label, "aria-label": label, "aria-pressed": String(mine?.value === value) };
    return action.button("button.quiet.thumb", props, icon(value ? "thumbUp" : "thumbDown"));
  };
  return may("answer") ? [thumb(1, "Helpful"), thumb(0, "Not helpful")] : [];
}

/** The thumbs under a turn of a chat. A chat has many, so each reads its run's scores only once. */
export const thumbs = component("div.thumbs", (/** @type {string} */ run, signal) => {
  if (!may("answer")) return () => false;
  const action = new Action();
  let erased = false;
  const read = () =>
    reports.scores(run).catch((error) => {
      erased = asProblem(error).status === 404; // A history can outlive its runs.
      if (!erased) throw error;
      return { scores: [] };
    });
  const polled = poll(read, signal, () => true);
  return () => !erased && [...thumbButtons(run, polled, action), action.view()];
});

/** Every score of a run that the caller may see, and a form to give one. */
export const scoresPanel = component("section.card.scores", (/** @type {string} */ run, signal) => {
  const polled = poll(() => reports.scores(run), signal, undefined, 5000);
  const action = new Action();
  const onsubmit = action.submit(async (field, form) => {
    await reports.score(run, { name: field("name").trim(), value: Number(field("value")), note: field("note") || undefined });
    form.reset();
  });
  const form = () =>
    h(
      "form",
      { onsubmit },
      field("Name", h("input", { name: "name", required: true, maxlength: 64, placeholder: "accuracy", autocomplete: "off", autocapitalize: "off" })),
      field("Value", h("input", { name: "value", required: true, type: "number", step: "any" })),
      field("Note", h("input", { name: "note", autocomplete: "off", dir: "auto" })),
      action.button("button", { acts: ["score", run] }, "Save"),
    );
  const item = (/** @type {Score} */ { name, value, note, by, time }) =>
    h("li", {}, h("span.chip", {}, h("bdi", {}, name), " ", h("b", {}, scoreValue(value))), h("bdi.prose", {}, note), h("span.caption", {}, by && [h("bdi", {}, by), " · "], when(time)));

  return () => {
    const scores = polled.value?.scores;
    return [
      h("header", {}, h("h3", {}, "Scores"), scores?.length === 0 && h("span.muted", {}, "None yet"), h("div.thumbs", {}, thumbButtons(run, polled, action))),
      Boolean(polled.problem?.status) && notice("bad", polled.problem?.message),
      Boolean(scores?.length) && h("ul", {}, scores?.map(item)),
      may("answer") && fold("give", { summary: h("span.muted", {}, "Give another score"), body: form }),
      action.view(),
    ];
  };
});
