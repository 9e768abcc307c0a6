import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { component, h } from "../lib/dom.js";
import { answerCard } from "../ui/answer.js";
import { approvalCard } from "../ui/approval.js";
import { pager } from "../ui/filters.js";
import { empty, heading, loaded, runLink, sessionLink, when } from "../ui/parts.js";
import { code } from "../ui/text.js";

/** @import {Approval, ApprovalPage, Unanswered, UnansweredPage} from "../api/keel.js" */
/** @import {Polled} from "../api/poll.js" */

/** @param {Approval | Unanswered} waiting A call may wait several times. */
const keyOf = ({ run, call_id: call, since }) => `${run} ${call} ${since}`;

/** @typedef {{first: Polled<ApprovalPage>, questions: Polled<UnansweredPage>, cursor: string}} Lists The first page has the questions too. */

export const approvalsPage = component("div.page.narrow.stack", (/** @type {Lists} */ { first, questions, cursor }, signal) => {
  const polled = cursor ? poll(() => keel.approvals({ cursor }), signal) : first;
  /** @type {Map<string, Approval | Unanswered>} An answered call keeps its place, or the next one's button would slide under the pointer. */
  const seen = new Map();

  return () => [
    heading("Approvals"),
    loaded(polled, ({ approvals }) => {
      const all = [...approvals, ...(cursor ? [] : (questions.value?.calls ?? []))];
      const waiting = new Set(all.map(keyOf));
      for (const call of all) seen.set(keyOf(call), call);
      if (seen.size === 0 && cursor) return empty("approvals", "No later call waits");
      if (seen.size === 0) {
        const example = "approve: [{tool: refund, when: args.amount > 50}]";
        return empty("approvals", "Nothing waits for you", h("p", {}, "Calls that write files or run commands wait here. An agent in keel.yaml can name others:"), code(example));
      }
      return [...seen].map(([key, call]) => {
        const context = [call.agent, " in ", sessionLink(call), " · ", runLink(call.run), " · ", when(call.since)];
        const shown = { run: call.run, context, gone: !waiting.has(key) };
        return "kind" in call ? answerCard(key, { ...shown, request: call }) : approvalCard(key, { ...shown, request: call });
      });
    }),
    pager(cursor, polled.value?.next),
  ];
});
