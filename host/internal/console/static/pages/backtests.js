// The reports that `kctl backtest` has kept, and one of them with each old run beside its new one.

import { poll } from "../api/poll.js";
import { reports } from "../api/reports.js";
import { component, h } from "../lib/dom.js";
import { cost, count, duration, line, plural, totalTokens } from "../lib/format.js";
import { href } from "../lib/router.js";
import { pager } from "../ui/filters.js";
import { icon } from "../ui/icons.js";
import { badge, empty, facts, fold, heading, loaded, notice, runLink, table, when } from "../ui/parts.js";
import { argumentLine, argumentList, code, prose } from "../ui/text.js";

/** @import {Backtest, BacktestCall, BacktestResult, BacktestRun, BacktestSummary, BacktestTotals, Rate} from "../api/reports.js" */

const outcomes = /** @type {const} */ (["same", "changed", "diverged", "failed"]);

/** The status whose colour each outcome or verdict has. */
const colours = new Map([["same", "ok"], ["changed", "running"], ["diverged", "waiting"], ["failed", "error"], ["better", "ok"], ["worse", "error"]]);

/** @type {(word: string, label?: string) => ReturnType<typeof badge>} */
const outcomeBadge = (word, label = word.replace("_", " ")) => badge(colours.get(word) ?? "", label);

/** @param {Backtest} report */
const candidate = ({ config, model, id }) => [config, model].filter(Boolean).join(" with ") || id;

/** @param {BacktestSummary} summary */
const tally = (summary) => h("span.tally", {}, outcomes.map((name) => summary[name] > 0 && outcomeBadge(name, `${count(summary[name])} ${name}`)));

export const backtestsPage = component("div.page.stack", (/** @type {string} */ cursor, signal) => {
  const polled = poll(() => reports.backtests({ cursor, limit: 20 }), signal, undefined, 5000);
  const row = (/** @type {Backtest} */ report) => {
    const { id, summary, started, finished } = report;
    const link = h("a.row-link", { href: href(["backtests", id]), "data-item": true }, h("bdi", {}, candidate(report)));
    return { key: id, cells: [h("div.line", {}, link, !finished && badge("unfinished")), tally(summary), plural(summary.runs, "run"), summary.paid ? cost(summary.paid) : "–", when(started)] };
  };
  const help = h("p", {}, "A backtest tries a changed config on recorded runs. The report of each one that asks a model is kept here.");
  return () => [
    heading("Backtests"),
    loaded(polled, ({ backtests, next }) => [
      backtests.length > 0 ? table(["Candidate.main", "Outcomes", "Tested.number", "Paid.number", "Started.number"], backtests.map(row)) : empty("backtests", "No backtests yet", help, code("kctl backtest --help")),
      pager(cursor, next),
    ]),
  ];
});

export const backtestPage = component("div.page", (/** @type {{id: string, cursor: string}} */ { id, cursor }, signal) => {
  const polled = poll(() => reports.backtest(id, { cursor }), signal, (report) => Boolean(report.finished), 5000);
  return () => {
    if (polled.problem?.status === 404) return empty("backtests", "There is no such backtest", h("p", {}, "A report goes when the last of its runs is erased."));
    return loaded(polled, (report) => {
      const { summary, results } = report;
      const firstToDiffer = results.find(({ outcome }) => outcome !== "same");
      return [
        h("p.crumbs", {}, h("a", { href: href(["backtests"]) }, "Backtests"), h("span.mono", {}, id)),
        heading(h("bdi", {}, candidate(report))),
        tally(summary),
        facts([
          ["Started", when(report.started)],
          ["Runs that differ", share(summary.differs)],
          ["Differ with no change", summary.noise && share(summary.noise)],
          ["Failing", `${count(summary.failing)} of ${count(summary.runs)}`],
          ["Paid", summary.paid && cost(summary.paid)],
        ]),
        !report.finished && notice("info", "This backtest is under way, or was killed. These are its results so far."),
        report.stopped && notice("warn", `Some runs were not tested: ${report.stopped}`),
        judged(report),
        h("div.sides", {}, comparison(summary), summary.causes && table(["What differs.wraps", "Runs.number"], summary.causes.map(({ cause, runs }) => ({ key: cause, cells: [cause, plural(runs, "run")] })))),
        h("h2", {}, "Runs"),
        h("div.results", {}, results.map((result) => resultFold(result, result === firstToDiffer))),
        pager(cursor, report.next),
      ];
    });
  };
});

/** @param {number} fraction */
const percent = (fraction) => `${Math.round(100 * fraction)}%`;

/** @param {Rate} rate */
function share({ count: some, of, low, high }) {
  return h("span", { title: "With the 95% interval of its rate" }, `${count(some)} of ${count(of)} `, h("span.caption", {}, `(${percent(low)}–${percent(high)})`));
}

/** @param {Backtest} report */
function judged({ judge, summary: { judged } }) {
  if (!judged) return false;
  const verdicts = `${judged.better} better, ${judged.worse} worse, ${judged.tie} tied and ${judged.not_judged} not judged`;
  return notice("info", h("b", {}, verdicts), ` (${judged.label}). The judge was asked: `, h("bdi", {}, judge));
}

/** @param {BacktestSummary} summary */
function comparison({ before, after, checks = [] }) {
  /** @type {[string, (totals: BacktestTotals) => string | ReturnType<typeof share>][]} */
  const measures = [
    ["Completed", ({ completed }) => share(completed)],
    ["Steps", ({ steps }) => count(steps)],
    ["Tokens", ({ usage }) => totalTokens(usage)],
    ["Cost", ({ usage }) => cost(usage)],
    ["Time", ({ seconds }) => duration(1000 * seconds)],
  ];
  const rows = [
    ...(before && after ? measures.map(([name, of]) => ({ key: name, cells: [name, of(before), of(after)] })) : []),
    ...checks.map((check, i) => ({ key: `check ${i}`, cells: [h("code", {}, check.expect), share(check.before), share(check.after)] })),
  ];
  const note = before && `The totals cover the ${plural(before.runs, "run")} that reached an end both times. Each range is a 95% interval.`;
  return rows.length > 0 && h("div.stack", {}, table(["Measure.wraps", "Old.number.labelled", "New.number.labelled"], rows), note && h("p.caption", {}, note));
}

/**
 * @param {BacktestResult} result
 * @param {boolean} open
 */
function resultFold(result, open) {
  const { run, outcome, input, causes, error, note, before, after, divergence, judgement, checks = [], changes = [] } = result;
  const summary = [
    outcomeBadge(outcome),
    h("bdi.brief.name", {}, line(input) || run),
    checks.some(({ passed }) => !passed) && badge("error", "fails a check"),
    judgement && outcomeBadge(judgement.verdict),
  ];
  const passes = (/** @type {boolean} */ passed) => badge(passed ? "ok" : "error", passed ? "passes" : "fails");
  const checked = (/** @type {"passed" | "passed_before"} */ side) =>
    checks.map((check) => h("p", {}, passes(check[side]), " ", h("code", {}, check.expect), side === "passed" && check.error && h("span.why", {}, ` ${check.error}`)));
  const body = () => [
    h("p.muted", {}, runLink(run), causes && ` · ${causes.join("; ")}`),
    line(input, 80) !== input && fold("prompt", { summary: "The whole prompt", body: () => prose(input) }),
    error && notice("warn", error),
    note && notice("info", note),
    (before || after) && h("div.sides", {}, side("Old", before, checked("passed_before")), side("New", after, checked("passed"))),
    divergence && notice("warn", "The new run was stopped at its call of ", h("code", {}, divergence.new.name), ", for which the old run has no result.", argumentList(divergence.new)),
    judgement && h("div", {}, h("h4", {}, `The judge's reasons (${judgement.label})`), judgement.reasons?.map((reason) => prose(reason))),
    ...changes.map(({ what, diff }, i) => fold(`change ${i}`, { summary: `The change to ${what}`, body: () => diffView(diff) })),
  ];
  return fold(run, { class: "card result", summary, open, body });
}

/**
 * @param {string} title
 * @param {BacktestRun | undefined} run
 * @param {ReturnType<typeof h>[]} checks
 */
function side(title, run, checks) {
  if (!run) return h("section.version", {}, h("h3", {}, title), h("p.muted", {}, "There is no such run."));
  const figures = [run.model, plural(run.steps, "step"), `${totalTokens(run.usage)} tokens`, run.usage.dollars && cost(run.usage), duration(1000 * run.seconds)];
  const callFold = (/** @type {BacktestCall} */ call, /** @type {number} */ i) => {
    const summary = [icon("tool"), h("b.mono", {}, call.name), h("span.brief.mono", {}, argumentLine({ ...call, call_id: "" })), call.approval && badge("waiting", "needs approval")];
    return fold(i, { summary, body: () => argumentList(call) });
  };
  return h(
    "section.version",
    {},
    h("h3", {}, title, " ", badge(run.status)),
    h("p.caption", {}, figures.filter(Boolean).join(" · ")),
    run.calls?.map(callFold),
    prose(run.output),
    run.error && h("p.why", {}, run.error.message),
    checks,
  );
}

/** @param {string} diff */
function diffView(diff) {
  return h("pre.code.diff", { tabindex: 0 }, diff.trimEnd().split("\n").map((text) => h(text.startsWith("+") ? "ins" : text.startsWith("-") ? "del" : "span", {}, `${text}\n`)));
}
