// A run is its log: this folds the events into what the console shows of it.

/** @import {Answer, AnswerRequest, ApprovalRequest, CallDraft, Data, Ending, RunEvent, ToolCall, ToolResult, Usage, Verdict} from "../api/events.js" */

/**
 * A stretch of time on the timeline. It has no end while it lasts.
 * @typedef {{kind: "model" | "compaction" | "tool" | "agent" | "wait", label: string, start: number, end?: number, failed?: boolean}} Span
 */
/**
 * @typedef {ToolCall & {spans: Span[], approval?: ApprovalRequest, verdict?: Verdict, result?: ToolResult,
 *   request?: AnswerRequest, answer?: Answer, child?: string, childTranscript?: Transcript, rewritten?: boolean}} Call
 */
/** @typedef {{tone: "info" | "warn", text: string, detail?: string}} Note */
/**
 * @typedef {{number: number, model: string, attempt: number, text: string, reasoning: string, answered: boolean,
 *   ended: boolean, usage?: Usage, spans: Span[], calls: Call[], drafts: Map<number, CallDraft>, remark?: string,
 *   before: Note[], notes: Note[]}} Step
 */

/** How many of a draft's last characters are kept, so that a long call stays cheap to draw. */
const draftTail = 2000;

/** How many characters of a steering prompt its note shows without being opened. */
const shortPrompt = 200;

export class Transcript {
  /** @type {RunEvent[]} The logged events, which chunks are not. */
  log = [];
  /** @type {Step[]} */
  steps = [];
  /** @type {Note[]} What has happened since the last step ended. */
  notes = [];
  /** @type {Data["run.started"] | undefined} */
  prompt;
  /** @type {Ending | undefined} */
  ending;
  /** @type {Usage} */
  usage = { input: 0, output: 0, cached: 0 };
  start = 0;
  /** @type {number | undefined} */
  end;
  cancelling = false;
  /** The answer of a run that has no step: a hook's, or that of the run which its prompt joined. */
  hookAnswer = "";

  get calls() {
    return this.steps.flatMap((step) => step.calls);
  }

  /** The messages that a fork or a retry took over, with those that its original had taken over. */
  get kept() {
    return this.prompt?.origin?.messages ?? [];
  }

  get keptSteps() {
    return this.kept.filter(({ role }) => role === "assistant").length;
  }

  /** @param {RunEvent} event One of a type that is not known here is only logged. */
  add(event) {
    const at = Date.parse(event.time);
    if (this.prompt?.joined) {
      // The rest of its stream is the other run's, whose own page has the steps.
      if (event.type === "run.ended") [this.ending, this.end, this.hookAnswer] = [event.data, at, event.data.output];
      return;
    }
    const last = this.steps.at(-1);
    const step = last?.ended ? undefined : last;
    if (event.type !== "llm.chunk") this.log.push(event);

    switch (event.type) {
      case "run.started":
        [this.prompt, this.start] = [event.data, at];
        break;
      case "step.start":
        this.steps.push({
          number: event.step ?? 0, model: event.data.model, attempt: 1, text: "", reasoning: "", answered: false, ended: false,
          spans: [{ kind: "model", label: event.data.model, start: at }], calls: [], drafts: new Map(), before: this.notes, notes: [],
        });
        this.notes = [];
        break;
      case "hook.result":
        if (!step) this.hookAnswer = event.data.text ?? "";
        break;
      case "cancel.requested":
        this.cancelling = true;
        break;
      case "llm.response":
      case "tool.result":
      case "context.compacted":
        if (event.data.usage) this.usage = sum(this.usage, event.data.usage);
        break;
      case "run.ended":
        [this.ending, this.end, this.usage] = [event.data, at, event.data.usage];
    }
    if (step) addToStep(step, event, at);
    const id = "call_id" in event.data && event.data.call_id;
    const call = step?.calls.find((call) => call.call_id === id);
    if (call) addToCall(call, event, at);
    const note = noteOf(event);
    if (note) this.#notesNow().push(note);
  }

  /** A note goes above the step's answer if it came before it. */
  #notesNow() {
    const step = this.steps.at(-1);
    if (!step || step.ended) return this.notes;
    return step.answered || step.text ? step.notes : step.before;
  }
}

/**
 * @param {Step} step
 * @param {RunEvent} event
 * @param {number} at
 */
function addToStep(step, { type, data }, at) {
  switch (type) {
    case "llm.chunk":
      if (step.answered || data.attempt !== step.attempt) break;
      step.text += data.text ?? "";
      step.reasoning += data.reasoning ?? "";
      if (data.tool_call) {
        const { index, name, arguments: piece } = data.tool_call;
        step.drafts.set(index, { index, name, arguments: ((step.drafts.get(index)?.arguments ?? "") + piece).slice(-draftTail) });
      }
      break;
    case "llm.retry":
      Object.assign(step, { attempt: data.attempt, model: data.model, text: "", reasoning: "", drafts: new Map() });
      close(step, at, "failure" in data).push({ kind: "model", label: `${data.model}, attempt ${data.attempt}`, start: at });
      break;
    case "context.compacted": {
      // If a model wrote the summary, that was the call in progress.
      const call = step.spans.at(-1);
      if (!call || !data.request) break;
      Object.assign(call, { kind: "compaction", label: "compaction", end: at });
      step.spans.push({ kind: "model", label: step.model, start: at });
      break;
    }
    case "timer.set":
      close(step, at, "failure" in data).push({ kind: "wait", label: data.reason, start: at });
      break;
    case "timer.fired":
      close(step, at);
      break;
    case "llm.response":
      Object.assign(step, { text: data.text, reasoning: data.reasoning, remark: data.notes, usage: data.usage, answered: true });
      step.calls = (data.tool_calls ?? []).map((call) => ({ ...call, spans: [] }));
      close(step, at);
      break;
    case "hook.result":
      step.text = data.text ?? "";
      step.spans.push({ kind: "tool", label: "check", start: step.spans.at(-1)?.end ?? at, end: at, failed: data.verdict === "refused" });
      break;
    case "step.end":
      step.ended = true;
      if (data.partial) {
        step.text = data.partial;
        step.notes.unshift({ tone: "warn", text: "The answer was cut off here" });
      }
      close(step, at, true);
  }
}

/**
 * @param {Call} call
 * @param {RunEvent} event
 * @param {number} at
 */
function addToCall(call, { type, data }, at) {
  switch (type) {
    case "tool.rewritten":
      if (data.arguments) [call.arguments, call.rewritten] = [data.arguments, true];
      break;
    case "approval.requested":
      [call.arguments, call.approval] = [data.arguments, data];
      call.spans.push({ kind: "wait", label: "approval", start: at });
      break;
    case "approval.resolved":
      call.verdict = data;
      if (data.correction?.final) call.arguments = data.correction.final;
      close(call, at);
      break;
    case "answer.requested":
      [call.request, call.answer] = [data, undefined];
      close(call, at).push({ kind: "wait", label: data.kind === "question" ? "answer" : "result", start: at });
      break;
    case "answer.given":
      call.answer = data;
      close(call, at);
      break;
    case "tool.call":
      [call.arguments, call.child] = [data.arguments, data.child_run];
      call.spans.push({ kind: data.child_run ? "agent" : data.until || data.awaits ? "wait" : "tool", label: data.awaits ?? call.name, start: at });
      break;
    case "tool.result":
      call.result = data;
      if (call.spans.length === 0) call.spans.push({ kind: "tool", label: call.name, start: at });
      close(call, at, data.status !== "ok");
  }
}

/**
 * Ends the span that is open, if one is.
 * @param {{spans: Span[]}} part
 * @param {number} at
 */
function close({ spans }, at, failed = false) {
  const span = spans.at(-1);
  if (span && !span.end) [span.end, span.failed] = [at, failed];
  return spans;
}

/**
 * @param {RunEvent} event
 * @returns {Note | undefined}
 */
function noteOf({ type, data }) {
  switch (type) {
    case "run.steered": {
      const files = (data.attachments ?? []).map((file) => `\n[attached: ${file.name ?? file.media_type}]`).join("");
      const isLong = data.input.length > shortPrompt || files !== "";
      return { tone: "info", text: `Steered: ${data.input.slice(0, shortPrompt)}${isLong ? "…" : ""}`, detail: isLong ? data.input + files : undefined };
    }
    case "skill.matched":
      return { tone: "info", text: `The skill ${data.id} leads this run (matched by ${data.by})` };
    case "context.compacted":
      return { tone: "info", text: `The context was compacted (${data.strategy})`, detail: data.summary };
    case "step.start":
      return data.repair ? { tone: "warn", text: "The answer was not accepted, and the model is asked again", detail: data.repair } : undefined;
    case "llm.retry":
      return { tone: "warn", text: `Attempt ${data.attempt}, with ${data.model}${data.error && `, after: ${data.error}`}` };
    case "timer.set":
      return { tone: "warn", text: `Waiting until ${new Date(data.until).toLocaleTimeString()}: ${data.reason}` };
    case "llm.response": {
      if (!["length", "filtered"].includes(data.finish)) return undefined;
      const { category, explanation } = data.stop_details ?? {};
      return { tone: "warn", text: `The answer was cut short (${data.finish}${category ? `, ${category}` : ""})${explanation ? `: ${explanation}` : ""}` };
    }
    case "hook.result":
      if (data.verdict === "refused") return { tone: "warn", text: `A hook ended the run: ${data.reason}` };
      return { tone: "info", text: data.verdict === "answered" ? "A hook answered, with no model" : `A hook ${data.verdict} the model's answer` };
    case "run.started":
      return data.cancelled && { tone: "warn", text: `Cancelled before it started${data.cancelled.reason && `: ${data.cancelled.reason}`}` };
    case "cancel.requested":
      return { tone: "warn", text: `Cancelled${data.by && ` by ${data.by}`}${data.reason && `: ${data.reason}`}` };
  }
}

/**
 * @param {Usage} a
 * @param {Usage} b
 * @returns {Usage}
 */
function sum(a, b) {
  return {
    input: a.input + b.input, output: a.output + b.output, cached: a.cached + b.cached,
    dollars: (a.dollars ?? 0) + (b.dollars ?? 0), estimated: a.estimated || b.estimated,
  };
}
