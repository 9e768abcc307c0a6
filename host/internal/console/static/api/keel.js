// The operations of openapi.yaml that the console uses.

import { queryString } from "../lib/router.js";
import { call } from "./http.js";
import { start } from "./start.js";

/** @import {Query} from "../lib/router.js" */
/** @import {AnswerRequest, ApprovalRequest, Attachment, Failure, ToolCall, Usage} from "./events.js" */

/** @typedef {{kind: string, run: string, step: number}} Origin The new run's first step takes the place of `step`. */
/** @typedef {{tenant?: string, user?: string}} Owner With neither, it is the operator. */
/** @typedef {Owner & {run: string, agent: string, session: string}} Ref */
/**
 * @typedef {Ref & {status: string, input: string, time: string, ended?: string, steps: number, usage: Usage, error?: Failure,
 *   unknown_calls?: number, parent_run?: string, origin?: Origin, caller?: Owner, labels?: Record<string, string>,
 *   trigger?: string, joined?: string}} Run
 */
/** @typedef {Ref & ApprovalRequest & {since: string, parent_run?: string}} Approval */
/** @typedef {{approvals: Approval[], next?: string}} ApprovalPage */
/** @typedef {Ref & AnswerRequest & {since: string, parent_run?: string}} Unanswered */
/** @typedef {{calls: Unanswered[], next?: string}} UnansweredPage */
/** @typedef {{name: string}} Agent */
/**
 * @typedef {{role: string, text?: string, reasoning?: string, internal?: boolean, attachments?: Attachment[],
 *   tool_calls?: ToolCall[], call_id?: string, name?: string, failed?: boolean, status?: string}} Message
 */
/** @typedef {{name: string, description?: string, parameters: unknown}} Tool */
/** @typedef {{model: string, system: string[], messages: Message[], tools: Tool[]}} ModelRequest */
/** @typedef {{at: number, model?: string, system?: string, results?: Record<string, string>, live?: boolean, recorded?: boolean}} Fork */
/** @typedef {{model?: string, system?: string, models?: string[], problem?: string}} ForkPreview */
/** @typedef {Owner & {agent: string, session: string, turn_count: number, active_run?: string, updated?: string}} SessionInfo */
/** @typedef {{run: string, status: string, input: string, started: string, message_count: number}} StoredTurn */
/** @typedef {Owner & {turns: StoredTurn[], messages: Message[], active_run?: string, state?: unknown}} Session */
/**
 * @typedef {{id: string, description: string, tags?: string[], category?: string, tools?: string[], dependencies?: string[],
 *   examples?: {input: string, output: string}[], trigger?: {type: string}, path?: string, body?: string}} Skill
 */
/** @typedef {{id: string, message: string}} SkillProblem */
/**
 * @typedef {{id: string, type: string, subject?: string, cron?: string, agent?: string, paused: boolean, running: boolean,
 *   problem?: string, lag: number, fired: number, filtered: number, errors: number, last_error?: string, next_tick?: string,
 *   waiting?: number, batches?: number, next_batch?: string}} Trigger
 */

const segment = encodeURIComponent;

/** @type {(agent: string, name: string, owner: Owner) => string} The name is in the query because a browser drops ".." from a path. */
const sessionPath = (agent, name, owner) => `agents/${segment(agent)}/sessions/-${queryString({ name, ...owner })}`;

export const keel = {
  /** @type {() => Promise<{agents: Agent[]}>} */
  agents: () => call("GET", "agents"),
  /** @type {(agent: string, session: string, text: string, more?: {caller?: Owner, model?: string}) => Promise<Ref>} */
  prompt: (agent, session, text, more) => start(`agents/${segment(agent)}/runs`, { text, session: session || undefined, ...more }),

  /** @type {(filter: Query) => Promise<{runs: Run[], next?: string}>} */
  runs: (filter) => call("GET", `runs${queryString(filter)}`),
  /** @type {(run: string) => Promise<Run>} */
  run: (run) => call("GET", `runs/${segment(run)}`),
  /** @type {(run: string, step: number) => Promise<ModelRequest>} */
  request: (run, step) => call("GET", `runs/${segment(run)}/steps/${step}/request`),
  /** @type {(run: string, verb: "cancel" | "approve" | "deny", body?: {call_id: string, reason: string, arguments?: unknown}) => Promise<void>} */
  control: (run, verb, body) => call("POST", `runs/${segment(run)}/${verb}`, { by: "console", ...body }),
  /** @type {(run: string) => Promise<Ref>} */
  retry: (run) => start(`runs/${segment(run)}/retry`),
  /** @type {(run: string) => Promise<ForkPreview>} */
  previewFork: (run) => call("GET", `runs/${segment(run)}/fork`),
  /** @type {(run: string, fork: Fork) => Promise<Ref>} */
  fork: (run, fork) => start(`runs/${segment(run)}/fork`, fork),
  /** @type {(page: Query) => Promise<ApprovalPage>} */
  approvals: (page) => call("GET", `approvals${queryString(page)}`),
  /** @type {(page?: Query) => Promise<UnansweredPage>} */
  questions: (page) => call("GET", `unanswered${queryString({ ...page, kind: "question" })}`),
  /** @type {(run: string, answer: {call_id: string, output?: string, error?: string}) => Promise<void>} */
  answer: (run, answer) => call("POST", `runs/${segment(run)}/answer`, { by: "console", ...answer }),

  /** @type {(agent: string, page: Query) => Promise<{sessions: SessionInfo[], next?: string}>} */
  sessions: (agent, page) => call("GET", `agents/${segment(agent)}/sessions${queryString(page)}`),
  /** @type {(agent: string, name: string, owner: Owner) => Promise<Session>} */
  session: (agent, name, owner) => call("GET", sessionPath(agent, name, owner)),

  /** @type {(filter: Query) => Promise<{skills: Skill[], problems?: SkillProblem[]}>} */
  skills: (filter) => call("GET", `skills${queryString(filter)}`),
  /** @type {() => Promise<SkillProblem[]>} Every list has all the problems, so this asks for a short one. */
  skillProblems: async () => (await keel.skills({ trigger: "schedule" })).problems ?? [],
  /** @type {(id: string) => Promise<Skill>} */
  skill: (id) => call("GET", `skills/${segment(id)}`),
  /** @type {() => Promise<{triggers: Trigger[]}>} */
  triggers: () => call("GET", "triggers"),
  /** @type {(id: string, verb: "pause" | "resume") => Promise<void>} */
  setTrigger: (id, verb) => call("POST", `triggers/${segment(id)}/${verb}`),
};
