package agents

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
)

// Verify folds a recorded run again, and checks that each event is what the loop
// decides at that point. What came from outside, such as a model's answer or a
// person's, it takes from the event, and checks that the run could take it then.
func Verify(all []events.Event) error {
	r, err := openRecording(all)
	if err != nil || len(r.log) == 0 {
		return err
	}
	s := fold(r.log[:1])
	for _, e := range r.log[1:] {
		if fault := r.check(s, e); fault != "" {
			return fmt.Errorf("event %d, %s in step %d: %s", e.Sequence.Number, e.Type(), e.Step, fault)
		}
		s.apply(e)
	}
	return nil
}

// check says why an event cannot follow a state.
func (r recording) check(s *state, e events.Event) string {
	switch step, isStep := e.Data.(events.StepStart); {
	case s.ended != nil:
		return "the run had ended"
	case e.Step != s.next(e.Data, e.Time).Step:
		return "it names the wrong step"
	case isStep && step.Spec != r.agent.hash:
		return "the agent is not the one that the step pinned"
	case s.spec == "" && s.cancel == nil && s.started.Refused == "" && s.started.Cancelled == nil && restsOnConfig(e.Data):
		return ""
	}
	loop := r.rerun(s, e, s.claim)
	// A worker that took over may have written it, without claiming a call of its own.
	for _, d := range append(r.fromOutside(s, e), loop, r.rerun(s, e, events.Claim{Delivery: math.MaxUint64})) {
		if w, ok := d.(write); ok && w.data.Type() == e.Type() && bytes.Equal(canonical(w.data), canonical(e.Data)) {
			return ""
		}
	}
	w, ok := loop.(write)
	switch {
	case !ok:
		return "the loop writes no such event here"
	case w.data.Type() != e.Type():
		return "the loop writes " + string(w.data.Type()) + " here"
	case requestIn(w.data) != requestIn(e.Data):
		return fmt.Sprintf("the request that the log gives has the hash %s, and the one that was sent had %s", requestIn(w.data), requestIn(e.Data))
	default:
		return difference(canonical(e.Data), canonical(w.data))
	}
}

// restsOnConfig reports whether an event before the first step is from the skills
// or the config of that moment, which no step has pinned.
func restsOnConfig(data events.Data) bool {
	switch d := data.(type) {
	case events.SkillIndexed, events.SkillMatched, events.SkillLoaded, events.TimerSet:
		return true
	case events.RunEnded:
		return d.Error != nil && d.Error.Source == events.SourcePrompt
	default:
		return false
	}
}

// rerun plays the holder of the latest hand-off, with the event as the source of all its I/O.
func (r recording) rerun(s *state, e events.Event, claim events.Claim) decision {
	in := input{now: e.Time, handoff: s.handoff, claim: claim, agent: r.agent, past: r.past, skillPlan: &skillPlan{}, guide: new("")}
	switch d := e.Data.(type) {
	case events.StepStart:
		in.claim, in.guide = d.Claim, &d.Guide
	case events.LLMRetry:
		in.claim = d.Claim
	case events.ToolRewritten:
		in.rewrites, in.rewritten = true, &d
	case events.SkillLoaded:
		in.skillUse = &skillUse{callID: d.CallID, skill: d.ID, output: strings.Repeat(" ", min(max(d.Bytes, 0), 1<<26))}
	case events.ToolResult:
		if in.skillUse = (&skillUse{callID: d.CallID, output: d.Output}); d.Status != events.ToolOK {
			in.skillUse.err = errors.New(d.Output)
		}
	}
	for {
		switch next := s.decide(in).(type) {
		case callModel:
			if in.outcome = outcomeIn(e.Data); in.outcome == nil {
				return next
			}
			in.outcome.follows, in.outcome.call = s.last.Sequence.Number, next
		case findWarnings:
			request, _ := e.Data.(events.ApprovalRequested)
			in.warnings = &callWarnings{callID: next.CallID, all: request.Warnings}
		case reserve:
			in.slot = &slot{follows: s.last.Sequence.Number, model: next.model.Name(), at: e.Time}
			if timer, ok := e.Data.(events.TimerSet); ok && timer.Until.After(e.Time) {
				in.slot.at = timer.Until
			}
		default:
			return next
		}
	}
}

// outcomeIn returns how the model call that led to an event ended, or nil.
func outcomeIn(data events.Data) *outcome {
	switch d := data.(type) {
	case events.LLMResponse:
		return &outcome{response: d}
	case events.ContextCompacted:
		return &outcome{response: events.LLMResponse{Text: d.Summary, Usage: d.Usage}}
	}
	f := failureIn(data)
	if f == nil {
		return nil
	}
	failed := &providers.Error{Fault: providers.Fault(f.Fault), RetryAfter: f.RetryAfter, Message: strings.TrimPrefix(f.Message, f.Model+": ")}
	return &outcome{response: events.LLMResponse{Usage: f.Usage}, err: failed}
}

func failureIn(data events.Data) *events.Failure {
	switch d := data.(type) {
	case events.LLMRetry:
		return d.Failure
	case events.TimerSet:
		return d.Failure
	case events.StepEnd:
		return d.Failure
	default:
		return nil
	}
}

func requestIn(data events.Data) string {
	switch d := data.(type) {
	case events.LLMResponse:
		return d.Request
	case events.ContextCompacted:
		return d.Request
	}
	if f := failureIn(data); f != nil {
		return f.Request
	}
	return ""
}

// fromOutside returns what a person, a timer, a ticket or a tool's worker could have decided.
func (r recording) fromOutside(s *state, e events.Event) []decision {
	switch d := e.Data.(type) {
	case events.CancelRequested:
		return []decision{s.decideCancel(d)}
	case events.RunResumed:
		return []decision{s.decidePlace(d.Ticket)}
	case events.TimerFired:
		return []decision{s.decideTimer(s.last.Sequence.Number)}
	case events.ApprovalResolved:
		if c := s.call(d.CallID); c != nil {
			return []decision{s.decideAnswer(d, e.Time), s.decideTimer(c.event)}
		}
	case events.ToolStart:
		if c := s.call(d.CallID); c != nil && c.release != nil {
			tool, _ := r.agent.tool(c.Name)
			return []decision{s.decideCall(callInput{id: d.CallID, idempotent: tool.Idempotent, claim: d.Claim})}
		}
	case events.ToolResult:
		if c := s.call(d.CallID); c != nil && c.release != nil {
			return []decision{r.resultOf(s, *c, d), s.decideTimer(c.event)}
		}
	}
	return nil
}

func (r recording) resultOf(s *state, c call, result events.ToolResult) decision {
	tool, _ := r.agent.tool(c.Name)
	begun := tool.Idempotent || c.claim != nil
	switch {
	case c.release.ChildRun != "" || c.release.Awaits != "":
		return s.decideReport(result, math.MaxInt)
	case tool.InLoop, result.Name != c.Name, result.Status == events.ToolOK && !begun, result.Status == events.ToolUnknown && c.claim == nil:
		return rest{}
	default:
		return s.decideCall(callInput{id: c.CallID, result: &result})
	}
}

// canonical is data as the log gives it back.
func canonical(data events.Data) []byte {
	raw, _ := events.Encode(data) // What cannot be encoded equals nothing that was stored.
	if decoded, err := raw.Decode(); err == nil {
		raw, _ = events.Encode(decoded)
	}
	return raw.JSON
}

func difference(logged, decided []byte) string {
	same := 0
	for same < min(len(logged), len(decided)) && logged[same] == decided[same] {
		same++
	}
	from := max(same-30, 0)
	return fmt.Sprintf("the log has …%s, and the loop decides …%s", text.Line(string(logged[from:]), 120), text.Line(string(decided[from:]), 120))
}
