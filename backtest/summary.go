package backtest

import (
	"math"
	"slices"

	"github.com/keel-agents/keel/events"
)

// Summary is what some results add up to. The zero value is that of none. Its size does not grow with their number.
type Summary struct {
	Runs     int `json:"runs"`
	Same     int `json:"same"`
	Changed  int `json:"changed"`
	Diverged int `json:"diverged"`
	Failed   int `json:"failed"`
	// Differs is the runs that are not the same, and Failing counts those that do not [Result.Passes].
	Differs Rate `json:"differs"`
	Failing int  `json:"failing"`
	// Causes has the most common first.
	Causes []Cause     `json:"causes,omitempty"`
	Checks []CheckRate `json:"checks,omitempty"`
	Judged *Judged     `json:"judged,omitempty"`
	// Noise is the repeats that are not the same as the recorded run.
	Noise Rate `json:"noise,omitzero"`
	// Before and After cover the same runs: those whose new run reached its end. One that was stopped would look cheap.
	Before Totals `json:"before,omitzero"`
	After  Totals `json:"after,omitzero"`
	// Paid is what the tests themselves consumed.
	Paid events.Usage `json:"paid,omitzero"`

	// repeated counts the runs that have repeats.
	repeated int
}

// Rate is a share of trials, with its 95% Wilson interval.
type Rate struct {
	Count int     `json:"count"`
	Of    int     `json:"of"`
	Low   float64 `json:"low"`
	High  float64 `json:"high"`
}

// add counts a trial. runs is how many independent ones there are, which is fewer than Of if some repeat a run.
func (r *Rate) add(counts bool, runs int) {
	const z = 1.96
	r.Of++
	if counts {
		r.Count++
	}
	p, n := float64(r.Count)/float64(r.Of), float64(runs)
	centre, spread := p+z*z/(2*n), z*math.Sqrt(p*(1-p)/n+z*z/(4*n*n))
	r.Low, r.High = max((centre-spread)/(1+z*z/n), 0), min((centre+spread)/(1+z*z/n), 1)
}

// Cause is one way in which runs differ.
type Cause struct {
	Cause string `json:"cause"`
	Runs  int    `json:"runs"`
	// Examples names the first few, and Detail is the diff or the error of the first.
	Examples []string `json:"examples"`
	Detail   string   `json:"detail,omitempty"`
}

// CheckRate is how often a check passes: for the recorded runs, the new ones, and the repeats.
type CheckRate struct {
	Expect   string `json:"expect"`
	Before   Rate   `json:"before"`
	After    Rate   `json:"after"`
	Repeated Rate   `json:"repeated,omitzero"`
}

// Judged counts a judge's verdicts.
type Judged struct {
	// Label is [ModelLabelled].
	Label     string `json:"label"`
	Better    int    `json:"better"`
	Worse     int    `json:"worse"`
	Tie       int    `json:"tie"`
	NotJudged int    `json:"not_judged"`
	// Wins is the better ones, of those that are better or worse.
	Wins Rate `json:"wins"`
}

// Totals is what the old or the new runs add up to.
type Totals struct {
	Runs      int          `json:"runs"`
	Completed Rate         `json:"completed"`
	Steps     int          `json:"steps"`
	Usage     events.Usage `json:"usage"`
	Seconds   float64      `json:"seconds"`
}

func (t *Totals) add(run *Run) {
	t.Runs++
	t.Completed.add(run.Status == events.StatusCompleted, t.Runs)
	t.Steps, t.Usage, t.Seconds = t.Steps+run.Steps, t.Usage.Plus(run.Usage), t.Seconds+run.Seconds
}

// Add counts a result. All results must have the same checks.
func (s *Summary) Add(r Result) {
	s.Runs++
	switch r.Outcome {
	case Same:
		s.Same++
	case Changed:
		s.Changed++
	case Diverged:
		s.Diverged++
	case Failed:
		s.Failed++
	}
	s.Differs.add(r.Outcome != Same, s.Runs)
	if !r.Passes() {
		s.Failing++
	}
	for _, cause := range r.Causes {
		s.addCause(cause, r)
	}
	s.addChecks(r)
	if r.Judgement != nil {
		s.addVerdict(r.Judgement.Verdict)
	}
	if r.Before != nil && r.After != nil && r.After.Status != StatusStopped {
		s.Before.add(r.Before)
		s.After.add(r.After)
	}
	s.Paid = s.Paid.Plus(r.Paid)
}

const (
	maxCauses   = 200
	maxExamples = 3
	otherCauses = "other causes"
)

func (s *Summary) addCause(cause string, r Result) {
	find := func() int { return slices.IndexFunc(s.Causes, func(c Cause) bool { return c.Cause == cause }) }
	if find() < 0 && len(s.Causes) >= maxCauses {
		cause = otherCauses
	}
	i := find()
	if i < 0 {
		i, s.Causes = len(s.Causes), append(s.Causes, Cause{Cause: cause, Detail: r.Error})
		if change := slices.IndexFunc(r.Changes, func(c Change) bool { return c.Cause == cause }); change >= 0 {
			s.Causes[i].Detail = r.Changes[change].Diff
		}
	}
	c := &s.Causes[i]
	c.Runs++
	if len(c.Examples) < maxExamples {
		c.Examples = append(c.Examples, r.Name())
	}
	slices.SortStableFunc(s.Causes, func(a, b Cause) int { return b.Runs - a.Runs })
}

// Name returns the run's file, or else its id.
func (r Result) Name() string {
	if r.File != "" {
		return r.File
	}
	return r.Run
}

func (s *Summary) addChecks(r Result) {
	for i, check := range r.Checks {
		if i == len(s.Checks) {
			s.Checks = append(s.Checks, CheckRate{Expect: check.Expect})
		}
		s.Checks[i].Before.add(check.PassedBefore, s.Runs)
		s.Checks[i].After.add(check.Passed, s.Runs)
	}
	if len(r.Repeats) > 0 {
		s.repeated++
	}
	for _, repeat := range r.Repeats {
		s.Noise.add(repeat.Outcome != Same, s.repeated)
		for i, passed := range repeat.Passed {
			s.Checks[i].Repeated.add(passed, s.repeated)
		}
	}
}

func (s *Summary) addVerdict(verdict Verdict) {
	if s.Judged == nil {
		s.Judged = &Judged{Label: ModelLabelled}
	}
	j := s.Judged
	switch verdict {
	case Better:
		j.Better++
	case Worse:
		j.Worse++
	case Tie:
		j.Tie++
	case NotJudged:
		j.NotJudged++
	}
	if verdict == Better || verdict == Worse {
		j.Wins.add(verdict == Better, j.Better+j.Worse)
	}
}
