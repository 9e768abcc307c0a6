import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { component, h } from "../lib/dom.js";
import { approvalCard } from "../ui/approval.js";
import { pager } from "../ui/filters.js";
import { empty, heading, loaded, runLink, sessionLink, when } from "../ui/parts.js";
import { code } from "../ui/text.js";

/** @import {Approval, ApprovalPage} from "../api/keel.js" */
/** @import {Polled} from "../api/poll.js" */

/** @param {Approval} approval */
const keyOf = ({ run, call_id: call }) => `${run} ${call}`;

export const approvalsPage = component("div.page.narrow.stack", (/** @type {{first: Polled<ApprovalPage>, cursor: string}} */ { first, cursor }, signal) => {
  const polled = cursor ? poll(() => keel.approvals({ cursor }), signal) : first;
  /** @type {Map<string, Approval>} An answered call keeps its place, or the next one's button would slide under the pointer. */
  const seen = new Map();

  return () => [
    heading("Approvals"),
    loaded(polled, ({ approvals }) => {
      const waiting = new Set(approvals.map(keyOf));
      for (const approval of approvals) seen.set(keyOf(approval), approval);
      if (seen.size === 0 && cursor) return empty("approvals", "No later call waits");
      if (seen.size === 0) {
        const example = "approve: [{tool: refund, when: args.amount > 50}]";
        return empty("approvals", "Nothing waits for you", h("p", {}, "Calls that write files or run commands wait here. An agent in keel.yaml can name others:"), code(example));
      }
      return [...seen].map(([key, approval]) => {
        const context = [approval.agent, " in ", sessionLink(approval), " · ", runLink(approval.run), " · ", when(approval.since)];
        return approvalCard(key, { run: approval.run, request: approval, context, gone: !waiting.has(key) });
      });
    }),
    pager(cursor, polled.value?.next),
  ];
});
