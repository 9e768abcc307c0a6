// Package report shows a backtest: in the terminal, as a page, and as JUnit XML. Begin with [Terminal] and [Files].
//
// All three are made from the same rows and lines, which are in this file. Results are shown as they come,
// and none is kept. Their text is users' and models', so each form escapes it.
package report

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/keel-agents/keel/backtest"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/text"
)

// row sets something of the old runs beside the same of the new.
type row struct{ What, Old, New string }

func headline(s backtest.Summary) string {
	return fmt.Sprintf("%s: %d same, %d changed, %d diverged, %d failed", text.Count(s.Runs, "run"), s.Same, s.Changed, s.Diverged, s.Failed)
}

// causeLine is such as "41 runs: refund would now need approval", or "3 runs would pass the budget".
func causeLine(c backtest.Cause, runs int) string {
	who := text.Count(c.Runs, "run")
	if c.Runs == runs && runs > 1 {
		who = "all"
	}
	if !strings.HasPrefix(c.Cause, "would ") {
		who += ":"
	}
	return who + " " + c.Cause
}

func rate(r backtest.Rate) string {
	if r.Of == 0 {
		return "-"
	}
	return fmt.Sprintf("%d of %d, %.0f%% (%.0f%% to %.0f%%)", r.Count, r.Of, 100*float64(r.Count)/float64(r.Of), 100*r.Low, 100*r.High)
}

// totalRows is empty if there are no new runs.
func totalRows(s backtest.Summary) []row {
	var rows []row
	for _, c := range s.Checks {
		rows = append(rows, row{"passes " + c.Expect, rate(c.Before), rate(c.After)})
	}
	if s.After.Runs == 0 {
		return rows
	}
	both := func(what string, show func(backtest.Totals) string) row {
		return row{what, show(s.Before), show(s.After)}
	}
	return append(rows,
		both("completed", func(t backtest.Totals) string { return rate(t.Completed) }),
		both("steps", func(t backtest.Totals) string { return fmt.Sprint(t.Steps) }),
		both("tokens", func(t backtest.Totals) string {
			return fmt.Sprintf("%d in, %d out%s", t.Usage.Input, t.Usage.Output, cli.EstimateMark(t.Usage))
		}),
		both("dollars", func(t backtest.Totals) string { return cmp.Or(cli.Dollars(t.Usage.Dollars), "-") }),
		both("time", func(t backtest.Totals) string { return seconds(t.Seconds) }),
	)
}

func seconds(s float64) string { return cli.Duration(time.Duration(s * float64(time.Second))) }

// findings is the sentences that follow the totals.
func findings(r backtest.Report) []string {
	s := r.Summary
	if s.Runs == 0 {
		return nil
	}
	lines := []string{"Differ: " + rate(s.Differs) + ". Each range is a 95% interval."}
	if n := s.After.Runs; n > 0 && n < s.Runs {
		lines = append(lines, fmt.Sprintf("Steps, tokens, dollars and time are of the %s whose new run reached its end.", text.Count(n, "run")))
	}
	if s.Noise.Of > 0 {
		reading := "So what differs under the candidate may be noise."
		if s.Differs.Low > s.Noise.High {
			reading = "The candidate differs more often than noise explains."
		}
		lines = append(lines, "The unchanged config differs from itself: "+rate(s.Noise)+". "+reading)
	}
	for _, c := range s.Checks {
		if c.Repeated.Of > 0 {
			lines = append(lines, "The unchanged config, asked again, passes "+c.Expect+": "+rate(c.Repeated)+".")
		}
	}
	if j := s.Judged; j != nil {
		line := fmt.Sprintf("Judged (%s) by %q: %d better, %d worse, %d tied, %d not judged.", j.Label, r.Judge, j.Better, j.Worse, j.Tie, j.NotJudged)
		if j.Wins.Of > 0 {
			line += " The new answer wins " + rate(j.Wins) + "."
		}
		lines = append(lines, line)
	}
	if s.Paid.Input > 0 {
		lines = append(lines, "Asking took "+cli.Tokens(s.Paid)+".")
	}
	return lines
}

// isWorthShowing reports whether a result has more to say than that it is the same.
func isWorthShowing(r backtest.Result) bool { return r.Outcome != backtest.Same || !r.Passes() }

// resultRows is what differs between a run's old and new course.
func resultRows(r backtest.Result) []row {
	if r.After == nil {
		return nil
	}
	if d := r.Divergence; d != nil {
		old := calls(d.Old)
		if len(d.Old) == 0 {
			old = "(no more calls; " + string(r.Before.Status) + ") " + r.Before.Output
		}
		return []row{{fmt.Sprint("step ", d.New.Step), old, calls([]backtest.Call{d.New})}}
	}
	var rows []row
	for _, candidate := range []row{
		{"status", string(r.Before.Status), string(r.After.Status)}, {"model", r.Before.Model, r.After.Model},
		{"calls", calls(r.Before.Calls), calls(r.After.Calls)}, {"answer", r.Before.Output, r.After.Output},
	} {
		if candidate.Old != candidate.New {
			rows = append(rows, candidate)
		}
	}
	return rows
}

func calls(all []backtest.Call) string {
	lines := make([]string, len(all))
	for i, c := range all {
		lines[i] = c.Name + " " + string(c.Arguments)
		if c.Approval {
			lines[i] += " (needs approval)"
		}
		if c.Status != "" && c.Status != "ok" {
			lines[i] += " (" + string(c.Status) + ")"
		}
	}
	return strings.Join(lines, "\n")
}

// remarks is a result's error, failed checks, verdict and note.
func remarks(r backtest.Result) []string {
	var lines []string
	if r.Error != "" {
		lines = append(lines, r.Error)
	}
	for _, c := range r.Checks {
		if !c.Passed {
			lines = append(lines, strings.TrimSuffix("fails "+c.Expect+": "+c.Error, ": "))
		}
	}
	if j := r.Judgement; j != nil {
		lines = append(lines, fmt.Sprintf("judged %s (%s): %s", j.Verdict, j.Label, strings.Join(j.Reasons, "\n")))
	}
	if r.Note != "" {
		lines = append(lines, "note: "+r.Note)
	}
	return lines
}
