package regress

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/backtest"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// Bounds on the bytes of a result's texts. A check reads the whole answer.
const (
	maxInput = 2 << 10
	maxText  = 32 << 10
)

// trial is one run's test.
type trial struct {
	*Backtest
	run       Recorded
	recording loop.Recording
	// now is the candidate's setup, and changes how that differs from the one that the run's answers came from.
	now     loop.Setup
	changes []loop.Change
	// dry says that no model may be called. A request with no stored answer then gives [wouldAsk].
	dry    bool
	result backtest.Result
}

// test returns a run's result. Its error is no fault of that run's: see [Backtest.Run].
func (b *Backtest) test(ctx context.Context, run Recorded) (backtest.Result, error) {
	t := b.open(ctx, run)
	err := t.finish(ctx)
	if ctx.Err() != nil {
		return t.result, context.Cause(ctx)
	}
	for _, side := range []*backtest.Run{t.result.Before, t.result.After} {
		if side != nil {
			side.Output = text.Cut(side.Output, maxText)
		}
	}
	return t.result, err
}

// open reads a run, and compares it with the candidate.
func (b *Backtest) open(ctx context.Context, run Recorded) *trial {
	t := &trial{Backtest: b, run: run, dry: b.Models == nil}
	t.result.Ref, t.result.File = run.name()
	all, err := run.load(ctx)
	if err == nil {
		t.recording, err = b.Candidate.Open(all)
	}
	if err == nil && len(t.recording.Log) == 0 {
		err = errors.New("it has no events: it is queued, or has been erased")
	}
	if err != nil {
		t.fail("the run cannot be read", err)
		return t
	}
	s := loop.Fold(t.recording.Log)
	t.result.Ref, t.result.Input, t.result.Outcome = s.First.Ref, text.Cut(s.Started.Input, maxInput), backtest.Same
	t.result.Before = runIn(t.recording.Log, events.StatusRunning)
	if t.recording.Setup().Hash() == "" {
		t.compareStepless(s)
	} else {
		t.compare(all)
	}
	return t
}

func (t *trial) compare(all []events.Event) {
	own := t.recording.Setup()
	accepted, err := t.recording.Accepted(all)
	if err != nil {
		t.fail("the run cannot be read", err)
		return
	}
	t.now, err = t.Candidate.Setup(t.recording, accepted)
	if err != nil {
		t.fail("would now be refused", err)
		return
	}
	// What kctl test --update accepted is no change to report, but the recorded answers did not come from it.
	t.changes = t.recording.Compare(own, t.now)
	if wasUpdated := all[len(all)-1].Sequence.Number > len(t.recording.Log); wasUpdated && t.Models == nil {
		t.report(t.recording.Compare(accepted, t.now))
	} else {
		t.report(t.changes)
	}
}

// compareStepless is for a run that called no model. The config had a part in that only if it refused the prompt.
func (t *trial) compareStepless(s *loop.State) {
	t.result.Note = "it took no step of its own"
	if s.Started.Joined != "" {
		t.result.Note = "its prompt joined the run " + s.Started.Joined + ", and is tested with that"
		return
	}
	ended := s.Ended
	if ended == nil || ended.Error == nil || ended.Error.Source != events.SourcePrompt || ended.Quota != nil || s.Started.Refused != "" {
		return
	}
	now, err := t.Candidate.Setup(t.recording, loop.Setup{})
	if err != nil {
		t.result.Note = "its prompt is still refused"
		return
	}
	t.now, t.changes, t.result.Note = now, t.recording.Compare(loop.Setup{}, now), ""
	t.report(t.changes)
}

func (t *trial) report(changes []loop.Change) {
	for _, c := range changes {
		t.result.Outcome = backtest.Changed
		t.result.Changes = append(t.result.Changes, backtest.Change{What: c.What, Cause: c.Cause, Steps: c.Steps, Diff: text.Cut(c.Diff, maxText)})
		t.addCauses(c.Cause)
	}
}

func (t *trial) addCauses(causes ...string) {
	for _, cause := range causes {
		if !slices.Contains(t.result.Causes, cause) {
			t.result.Causes = append(t.result.Causes, cause)
		}
	}
}

func (t *trial) fail(cause string, err error) {
	t.result.Outcome, t.result.Error = backtest.Failed, text.Cut(err.Error(), maxText)
	t.addCauses(cause)
}

// finish makes the new run if anything needs it, and then checks, judges and repeats it.
func (t *trial) finish(ctx context.Context) error {
	if t.Models == nil && len(t.Expect) == 0 {
		return nil
	}
	isReadable := t.result.Outcome != backtest.Failed
	if isReadable {
		if err := t.rerun(ctx); err != nil {
			return err
		}
	}
	t.result.Checks = t.check()
	if t.Models == nil {
		return nil
	}
	if t.Judge != "" {
		if err := t.judge(ctx); err != nil {
			return err
		}
	}
	if !isReadable || t.result.Before.Steps == 0 {
		return nil
	}
	return t.repeat(ctx)
}

const candidateSample = "candidate"

func (t *trial) rerun(ctx context.Context) error {
	rerun, err := t.recording.Rerun(t.now, t.changes, t.outside(ctx, candidateSample, t.now))
	if _, needsModel := errors.AsType[wouldAsk](err); needsModel {
		return nil
	}
	if err != nil {
		return err
	}
	if len(t.changes) == 0 {
		t.result.After = new(*t.result.Before)
		return nil
	}
	t.result.After = runIn(rerun.Log, backtest.StatusStopped)
	if t.Models == nil {
		return nil // Only the checks need it.
	}
	var causes []string
	t.result.Outcome, causes = outcomeOf(rerun, t.result.Before, t.result.After)
	t.addCauses(causes...)
	switch t.result.Outcome {
	case backtest.Failed:
		t.result.Error = t.result.After.Error.Error()
	case backtest.Diverged:
		t.result.Divergence = &backtest.Divergence{New: callOf(*rerun.Unrecorded), Old: callsOf(rerun.Instead)}
	}
	switch status := t.result.Before.Status; {
	case rerun.Unchecked:
		t.result.Note = "hooks checked the old answer, and not the new one"
	case status == events.StatusCancelled:
		t.result.Note = "the old run was cancelled, and the new one is not"
	case status == events.StatusRunning:
		t.result.Note = "the old run had not ended"
	}
	return nil
}

func repeatSample(i int) string { return fmt.Sprint("repeat ", i+1) }

func (t *trial) repeat(ctx context.Context) error {
	for i := range t.Repeat {
		rerun, err := t.recording.Repeat(t.changes, t.outside(ctx, repeatSample(i), t.recording.Setup()))
		if err != nil {
			return err
		}
		var repeat backtest.Repeat
		after := runIn(rerun.Log, backtest.StatusStopped)
		repeat.Outcome, _ = outcomeOf(rerun, t.result.Before, after)
		for _, e := range t.Expect {
			passed, _ := e.holds(t.result.Before, after) // An error fails it.
			repeat.Passed = append(repeat.Passed, passed && repeat.Outcome != backtest.Failed)
		}
		t.result.Repeats = append(t.result.Repeats, repeat)
	}
	return nil
}

// outcomeOf compares a new run with the old, and returns the ways in which it differs.
func outcomeOf(rerun loop.Rerun, before, after *backtest.Run) (backtest.Outcome, []string) {
	if call := rerun.Unrecorded; call != nil {
		return backtest.Diverged, []string{causeOfDivergence(*call, rerun.Instead)}
	}
	// A failure that only repeats a recorded one is no news.
	if after.Error != nil && (rerun.Asked > 0 || before.Error == nil) {
		return backtest.Failed, []string{"would end with an error from the " + string(after.Error.Source)}
	}
	var causes []string
	if after.Status != before.Status {
		causes = append(causes, "would now end as "+string(after.Status))
	}
	if !slices.EqualFunc(before.Calls, after.Calls, isSameCall) {
		causes = append(causes, "the calls changed")
	}
	sameResult := before.Result != nil && after.Result != nil && text.SameJSON(before.Result, after.Result)
	if after.Output != before.Output && !sameResult {
		causes = append(causes, "the answer changed")
	}
	if causes == nil {
		return backtest.Same, nil
	}
	return backtest.Changed, causes
}

func isSameCall(a, b backtest.Call) bool {
	return a.Name == b.Name && a.Approval == b.Approval && a.Status == b.Status && text.SameJSON(a.Arguments, b.Arguments)
}

func causeOfDivergence(call loop.LoggedCall, instead []loop.LoggedCall) string {
	switch {
	case len(instead) == 0 || instead[0].Name != call.Name:
		return "would make a new call to " + call.Name
	case text.SameJSON(instead[0].FinalArguments(), call.FinalArguments()):
		return "would run a call to " + call.Name + " that has no recorded result"
	default:
		return "would call " + call.Name + " with other arguments"
	}
}

// runIn sums up a log. unended is its status if it has no end.
func runIn(log []events.Event, unended events.Status) *backtest.Run {
	last := log[len(log)-1]
	run := &backtest.Run{Status: unended, Steps: last.Step, Calls: callsOf(loop.CallsIn(log))}
	if ended, ok := last.Data.(events.RunEnded); ok {
		run.Status, run.Output, run.Result, run.Error = ended.Status, ended.Output, ended.Result, ended.Error
	}
	for _, e := range log {
		switch d := e.Data.(type) {
		case events.StepStart:
			run.Model = d.Model
		case events.LLMRetry:
			run.Model = d.Model
		}
	}
	usage, worked := loop.SpentIn(log)
	run.Usage, run.Seconds = usage, worked.Seconds()
	return run
}

func callsOf(logged []loop.LoggedCall) []backtest.Call {
	calls := make([]backtest.Call, len(logged))
	for i, c := range logged {
		calls[i] = callOf(c)
	}
	return calls
}

func callOf(c loop.LoggedCall) backtest.Call {
	call := backtest.Call{Step: c.Step, Name: c.Name, Arguments: c.FinalArguments(), Approval: c.Approval != nil}
	if c.Result != nil {
		call.Status = c.Result.Status
	}
	return call
}
