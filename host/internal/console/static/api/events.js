// The events of a run, as docs/protocol.md gives them: the types and fields that the console reads.

/** @import {Message, Origin} from "./keel.js" */

/** @typedef {{input: number, output: number, cached: number, dollars?: number, estimated?: boolean}} Usage */
/** @typedef {{source: string, message: string}} Failure */
/** @typedef {{name?: string, media_type?: string, data: string}} Attachment */
/** @typedef {{call_id: string, name: string, arguments: unknown, raw_arguments?: string}} ToolCall */
/** @typedef {{call_id: string, name: string, arguments: unknown, reason?: string, warnings?: string[], self?: boolean, expires?: string,
 *   void_on?: {events: {event: string}[]}}} ApprovalRequest */
/** @typedef {{call_id: string, name: string, kind: string, arguments?: unknown, question?: string, options?: string[],
 *   schema?: {properties?: object}, expires?: string}} AnswerRequest */
/** @typedef {{call_id: string, kind: string, output: string, error?: string, by?: string}} Answer */
/** @typedef {{index: number, name: string, arguments: string}} CallDraft A call, or a piece of one, as the model writes it. */
/** @typedef {{call_id: string, approved: boolean, by: string, reason: string, correction?: {arguments: unknown, final?: unknown}}} Verdict */
/** @typedef {{call_id: string, status: string, output: string, withdrawn?: boolean, attachments?: Attachment[], usage?: Usage}} ToolResult */
/** @typedef {{status: string, output: string, result?: unknown, usage: Usage, error?: Failure, spent?: string, quota?: {per: string, period: string}}} Ending */

/**
 * @typedef {{
 *   "run.started": {input: string, joined?: string, model: string, attachments?: Attachment[], origin?: Origin & {messages?: Message[]},
 *     cancelled?: {reason: string}},
 *   "run.steered": {run: string, input: string, attachments?: Attachment[]},
 *   "skill.matched": {id: string, by: string},
 *   "skill.loaded": {id: string, bytes: number},
 *   "step.start": {model: string, repair?: string},
 *   "llm.chunk": {attempt: number, text?: string, reasoning?: string, tool_call?: CallDraft},
 *   "llm.retry": {attempt: number, error: string, model: string},
 *   "llm.response": {text: string, reasoning: string, notes?: string, tool_calls: ToolCall[] | null, finish: string,
 *     stop_details?: {category?: string, explanation?: string}, usage: Usage},
 *   "hook.result": {verdict: string, text?: string, reason?: string},
 *   "timer.set": {until: string, reason: string},
 *   "timer.fired": {},
 *   "approval.requested": ApprovalRequest,
 *   "approval.resolved": Verdict,
 *   "answer.requested": AnswerRequest,
 *   "answer.given": Answer,
 *   "tool.rewritten": {call_id: string, arguments?: unknown},
 *   "tool.call": ToolCall & {until?: string, awaits?: string, child_run?: string},
 *   "tool.result": ToolResult,
 *   "context.compacted": {strategy: string, summary: string, usage?: Usage, request?: string},
 *   "cancel.requested": {by: string, reason: string},
 *   "step.end": {error?: Failure, partial?: string},
 *   "run.ended": Ending,
 * }} Data
 */

/** @typedef {{time: string, sequence: string, step?: number}} Envelope */
/** @typedef {{[T in keyof Data]: Envelope & {type: T, data: Data[T]}}[keyof Data]} RunEvent */

export {};
