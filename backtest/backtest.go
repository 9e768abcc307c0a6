// Package backtest defines what kctl backtest reports. It does no I/O.
//
// Begin with [Result], which is what became of one recorded run under a candidate config. A [Summary]
// adds results up, and a [Report] is a backtest that asked a model, as the store keeps it.
package backtest

import (
	"encoding/json"
	"slices"
	"time"

	"github.com/keel-agents/keel/events"
)

// Report is a backtest that is kept. Its Summary is made from the results that the store still has
// and that the reader may see, so it holds nothing of a run that was erased.
type Report struct {
	// ID sorts by when it started.
	ID      string    `json:"id"`
	Started time.Time `json:"started"`
	// Finished is zero if it is under way, or was killed.
	Finished time.Time `json:"finished,omitzero"`
	// Config is the name of the candidate's file, and Model the one that replaced its agents' own, if any.
	Config string `json:"config,omitempty"`
	Model  string `json:"model,omitempty"`
	// Judge is the question that a model was asked about each pair of answers, if any.
	Judge string `json:"judge,omitempty"`
	// Stopped says why some runs were left untested, if any were.
	Stopped string  `json:"stopped,omitempty"`
	Summary Summary `json:"summary"`
}

// Outcome is how a run fared under the candidate.
type Outcome string

// The outcomes.
const (
	// Same means that nothing differs. If a model was asked, it means the same calls and the same answer.
	Same Outcome = "same"
	// Changed means that something differs.
	Changed Outcome = "changed"
	// Diverged means that the run came to a call for which the recording has no result, and was stopped there.
	Diverged Outcome = "diverged"
	// Failed means that the run could not be tested, or that it would now end with an error.
	Failed Outcome = "failed"
)

// Result is what became of one run.
type Result struct {
	// Ref is the recorded run. It is empty for a file that holds none.
	events.Ref
	// File is set if the run was read from one.
	File    string  `json:"file,omitempty"`
	Outcome Outcome `json:"outcome"`
	// Causes is the ways in which it differs, each worded alike for all the runs that share it.
	Causes []string `json:"causes,omitempty"`
	// Error is why it failed.
	Error string `json:"error,omitempty"`
	// Note says what the test could not cover, if anything.
	Note  string `json:"note,omitempty"`
	Input string `json:"input"`
	// Changes is what the candidate changes in the recorded requests and calls.
	Changes []Change `json:"changes,omitempty"`

	// Before is the recorded run. After is the new one, if a model was asked or a check needed it.
	Before *Run `json:"before,omitempty"`
	After  *Run `json:"after,omitempty"`
	// Divergence is set if the outcome is [Diverged].
	Divergence *Divergence `json:"divergence,omitempty"`
	Checks     []Check     `json:"checks,omitempty"`
	Judgement  *Judgement  `json:"judgement,omitempty"`
	// Repeats is the runs under the unchanged config.
	Repeats []Repeat `json:"repeats,omitempty"`
	// Paid is what testing the run consumed, without the answers that an earlier, killed backtest had stored.
	Paid events.Usage `json:"paid,omitzero"`

	// Cursor is its position among the results of a kept report.
	Cursor string `json:"-"`
}

// Passes reports whether the run's checks and judgement pass, or with none of those whether it is the same.
func (r Result) Passes() bool {
	if len(r.Checks) == 0 && r.Judgement == nil {
		return r.Outcome == Same
	}
	judgedBadly := r.Judgement != nil && (r.Judgement.Verdict == Worse || r.Judgement.Verdict == NotJudged)
	return !judgedBadly && !slices.ContainsFunc(r.Checks, func(c Check) bool { return !c.Passed })
}

// Change is one way in which the candidate changes a recorded request or call.
type Change struct {
	// What names the part, such as "the system prompt", and Cause is among the result's Causes.
	What  string `json:"what"`
	Cause string `json:"cause"`
	Steps []int  `json:"steps"`
	// Diff has the hunks of a unified diff.
	Diff string `json:"diff"`
}

// StatusStopped is the status of a new run that was stopped before its end.
const StatusStopped events.Status = "stopped"

// Run is an old or a new run. Its JSON is what a check reads.
type Run struct {
	Status events.Status `json:"status"`
	Output string        `json:"output"`
	// Result is the answer as JSON, or null if there is no output schema.
	Result json.RawMessage `json:"result"`
	Error  *events.Error   `json:"error,omitempty"`
	// Model is the last one that it called.
	Model string `json:"model"`
	Calls []Call `json:"calls"`
	Steps int    `json:"steps"`
	// Usage leaves out sub-agents, whose runs are tested by themselves.
	Usage events.Usage `json:"usage"`
	// Seconds is its time in model and tool calls. A recorded result counts as long as it took.
	Seconds float64 `json:"seconds"`
}

// Call is a tool call of a [Run].
type Call struct {
	Step int    `json:"step"`
	Name string `json:"name"`
	// Arguments is what the tool gets, bound ones included.
	Arguments json.RawMessage `json:"arguments"`
	// Approval says that it waits for a person.
	Approval bool `json:"approval"`
	// Status is empty if it has no result.
	Status events.ToolStatus `json:"status"`
}

// Divergence is the call that a new run was stopped at.
type Divergence struct {
	New Call `json:"new"`
	// Old is what the recorded run called there. It is empty if that made no more calls.
	Old []Call `json:"old"`
}

// Check is a CEL condition, and whether it holds.
type Check struct {
	Expect string `json:"expect"`
	// Passed is for the new run, and PassedBefore for the recorded one.
	Passed       bool `json:"passed"`
	PassedBefore bool `json:"passed_before"`
	// Error is why it could not be evaluated for the new run, which fails it.
	Error string `json:"error,omitempty"`
}

// ModelLabelled is the Label of whatever a model has judged.
const ModelLabelled = "model-labelled"

// Judgement is a model's comparison of the old and the new answer.
type Judgement struct {
	Verdict Verdict `json:"verdict"`
	// Label is [ModelLabelled].
	Label string `json:"label"`
	// Model is the judge. It is empty if none was asked, as for equal answers.
	Model string `json:"model,omitempty"`
	// Reasons has the judge's words for each order, the old answer first, or else why it was not asked.
	Reasons []string `json:"reasons"`
}

// Verdict says how the new answer compares with the old.
type Verdict string

// The verdicts.
const (
	// Better and Worse need the judge to say so in both orders.
	Better Verdict = "better"
	Worse  Verdict = "worse"
	// Tie means equal answers, or that the judge found neither better in both orders.
	Tie Verdict = "tie"
	// NotJudged means that there was no new answer, or that the judge gave no verdict.
	NotJudged Verdict = "not_judged"
)

// Repeat is the run under its own config, with the model asked anew.
type Repeat struct {
	Outcome Outcome `json:"outcome"`
	// Passed has an entry for each of the result's Checks.
	Passed []bool `json:"passed,omitempty"`
}
