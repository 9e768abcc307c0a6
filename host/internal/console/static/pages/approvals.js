import { keel } from "../api/keel.js";
import { fromNow, poll } from "../api/poll.js";
import { may } from "../api/signin.js";
import { component, h } from "../lib/dom.js";
import { href } from "../lib/router.js";
import { answerCard } from "../ui/answer.js";
import { approvalCard } from "../ui/approval.js";
import { pager } from "../ui/filters.js";
import { empty, heading, loaded, ownerName, runLink, sessionLink, when } from "../ui/parts.js";
import { code } from "../ui/text.js";

/** @import {Approval, ApprovalPage, Unanswered, UnansweredPage} from "../api/keel.js" */
/** @import {Polled} from "../api/poll.js" */

/** @param {Approval | Unanswered} waiting A call may wait several times. */
const keyOf = ({ run, call_id: call, since }) => `${run} ${call} ${since}`;

/** @typedef {{approvals: Polled<ApprovalPage>, questions: Polled<UnansweredPage>}} Waiting The first page of each. */

/** The first page has the approvals and the questions. Later pages have one kind, as does `?only=questions`. */
export const approvalsPage = component("div.page.narrow.stack", (/** @type {{waiting: Waiting, query: URLSearchParams}} */ { waiting: first, query }, signal) => {
  const cursor = query.get("cursor") ?? "";
  const onlyQuestions = query.get("only") === "questions";
  // An earlier answer may list a call that no longer waits, which would then keep its place.
  const approvals = cursor && !onlyQuestions ? poll(() => keel.approvals({ cursor }), signal) : fromNow(first.approvals);
  const questions = cursor && onlyQuestions ? poll(() => keel.questions({ cursor }), signal) : fromNow(first.questions);
  /** @type {Polled<{next?: string}>} */
  const paged = onlyQuestions ? questions : approvals;
  /** @type {Map<string, Approval | Unanswered>} An answered call keeps its place, or the next one's button would slide under the pointer. */
  const seen = new Map();

  const cards = () => {
    const all = [...(onlyQuestions ? [] : (approvals.value?.approvals ?? [])), ...(onlyQuestions || !cursor ? (questions.value?.calls ?? []) : [])];
    const waiting = new Set(all.map(keyOf));
    for (const call of all) seen.set(keyOf(call), call);
    if (seen.size === 0) return nothing(cursor, onlyQuestions);
    return [...seen].map(([key, call]) => {
      const owner = ownerName(call);
      const context = [call.agent, owner && " for ", owner && h("bdi", {}, owner), " in ", sessionLink(call), " · ", runLink(call.run), " · ", when(call.since)];
      const shown = { run: call.run, context, gone: !waiting.has(key) };
      return "kind" in call ? answerCard(key, { ...shown, request: call }) : approvalCard(key, { ...shown, request: call });
    });
  };
  const tab = (/** @type {string} */ label, /** @type {string} */ only) => h("a", { href: href(["approvals"], { only }), "aria-current": Boolean(only) === onlyQuestions && "true" }, label);

  return () => [
    heading("Approvals"),
    h("div.tabs", {}, tab("All that waits", ""), tab("Questions", "questions")),
    loaded(paged, cards),
    pager(cursor, paged.value?.next),
    !cursor && !onlyQuestions && questions.value?.next && h("a", { href: href(["approvals"], { only: "questions", cursor: questions.value.next }) }, "More questions"),
  ];
});

/**
 * @param {string} cursor
 * @param {boolean} onlyQuestions
 */
function nothing(cursor, onlyQuestions) {
  if (cursor) return empty("approvals", "No later call waits");
  if (onlyQuestions) return empty("sessions", "No question waits");
  const example = "approve: [{tool: refund, when: args.amount > 50}]";
  const help = may("administer") && [h("p", {}, "Calls that write files or run commands wait here. An agent in keel.yaml can name others:"), code(example)];
  return empty("approvals", "Nothing waits for you", help);
}
