// The operations of openapi.yaml that sum runs up or judge them.

import { queryString } from "../lib/router.js";
import { call } from "./http.js";

/** @import {Query} from "../lib/router.js" */
/** @import {Failure, Usage} from "./events.js" */
/** @import {Owner, Ref} from "./keel.js" */

/** @typedef {{start: string, runs: number, failed: number, usage: Usage, seconds?: {median: number, p95: number, of: number}}} Period */
/**
 * @typedef {Owner & Usage & {agent?: string, model?: string, day?: string, spec?: string, first_used?: string, runs: number,
 *   scores?: Record<string, {mean: number, count: number}>}} UsageTotal
 */
/** @typedef {{name: string, value: number, note?: string, by?: string, caller?: Owner, time: string}} Score */

/** @typedef {{count: number, of: number, low: number, high: number}} Rate With its 95% interval. */
/** @typedef {{runs: number, completed: Rate, steps: number, usage: Usage, seconds: number}} BacktestTotals */
/**
 * @typedef {{runs: number, same: number, changed: number, diverged: number, failed: number, differs: Rate, failing: number,
 *   causes?: {cause: string, runs: number}[], checks?: {expect: string, before: Rate, after: Rate}[], noise?: Rate,
 *   judged?: {label: string, better: number, worse: number, tie: number, not_judged: number},
 *   before?: BacktestTotals, after?: BacktestTotals, paid?: Usage}} BacktestSummary
 */
/**
 * @typedef {{id: string, started: string, finished?: string, config?: string, model?: string, judge?: string, stopped?: string,
 *   summary: BacktestSummary}} Backtest
 */
/** @typedef {{step: number, name: string, arguments: unknown, approval: boolean, status: string}} BacktestCall */
/** @typedef {{status: string, output: string, error?: Failure, model: string, calls: BacktestCall[] | null, steps: number, usage: Usage, seconds: number}} BacktestRun */
/**
 * @typedef {Ref & {outcome: string, input: string, causes?: string[], error?: string, note?: string, changes?: {what: string, diff: string}[],
 *   before?: BacktestRun, after?: BacktestRun, divergence?: {new: BacktestCall},
 *   checks?: {expect: string, passed: boolean, passed_before: boolean, error?: string}[],
 *   judgement?: {verdict: string, label: string, reasons: string[] | null}}} BacktestResult
 */

const segment = encodeURIComponent;

export const reports = {
  /** @type {(filter: Query) => Promise<{periods: Period[]}>} */
  activity: (filter) => call("GET", `activity${queryString(filter)}`),
  /** @type {(filter: Query) => Promise<{usage: UsageTotal[]}>} */
  usage: (filter) => call("GET", `usage${queryString(filter)}`),

  /** @type {(run: string) => Promise<{scores: Score[]}>} */
  scores: (run) => call("GET", `runs/${segment(run)}/scores`),
  /** @type {(run: string, score: Pick<Score, "name" | "value" | "note">) => Promise<Score>} */
  score: (run, score) => call("POST", `runs/${segment(run)}/scores`, { by: "console", ...score }),

  /** @type {(page: Query) => Promise<{backtests: Backtest[], next?: string}>} */
  backtests: (page) => call("GET", `backtests${queryString(page)}`),
  /** @type {(id: string, page: Query) => Promise<Backtest & {results: BacktestResult[], next?: string}>} */
  backtest: (id, page) => call("GET", `backtests/${segment(id)}${queryString(page)}`),
};
