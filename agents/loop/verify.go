package loop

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

// Verify folds a recorded run again, and checks that each event is what the loop decides at that
// point. What came from outside, such as a model's answer or a person's, it takes from the event,
// and checks that the run could accept it then. The error names the first event that differs.
func Verify(all []events.Event) error {
	r, err := OpenRecording(all)
	if err != nil || len(r.Log) == 0 {
		return err
	}
	s := Fold(r.Log[:1])
	for _, e := range r.Log[1:] {
		if fault := r.check(s, e); fault != "" {
			return fmt.Errorf("event %d, %s in step %d: %s", e.Sequence.Number, e.Type(), e.Step, fault)
		}
		s.Apply(e)
	}
	return nil
}

// Recording is a run's log, together with the session and the agent that its events only name.
type Recording struct {
	// Log has no chunks, and is in order from run.started on.
	Log []events.Event
	// History is the session as it was before the run.
	History *events.View
	// agent is nil if the run has pinned none.
	agent   *PinnedAgent
	compile func(hash string, spec events.AgentSpec) (*PinnedAgent, error)
}

// OpenRecording reads a run as the client records it: with the session in run.started, and the
// agent in the first step.start. It fails if either is missing, or the events are out of order.
func OpenRecording(all []events.Event) (Recording, error) { return OpenRecordingWith(all, Compile) }

// OpenRecordingWith is [OpenRecording] with a function in place of [Compile], such as one that caches.
func OpenRecordingWith(all []events.Event, compile func(hash string, spec events.AgentSpec) (*PinnedAgent, error)) (Recording, error) {
	r := Recording{compile: compile}
	for _, e := range all {
		switch d := e.Data.(type) {
		case events.LLMChunk, events.Raw:
			continue
		case events.RunStarted:
			r.History, d.View = d.View, nil
			e.Data = d
		case events.StepStart:
			if err := r.pin(d.Agent); err != nil {
				return r, err
			}
			d.Agent = nil
			e.Data = d
		case events.HookResult:
			if err := r.pin(d.Agent); err != nil {
				return r, err
			}
			d.Agent = nil
			e.Data = d
		}
		if due := len(r.Log) + 1; e.Sequence.Number != due || (due == 1) != (e.Type() == events.TypeRunStarted) || e.Run != all[0].Run {
			return r, fmt.Errorf("event %d of %s, %s, is where event %d of one run should be", e.Sequence.Number, e.Run, e.Type(), due)
		}
		r.Log = append(r.Log, e)
	}
	if len(r.Log) > 0 && r.History == nil {
		return r, errors.New("the events lack the session's earlier view; save the run with kctl replay --json")
	}
	return r, nil
}

func (r *Recording) pin(agent *events.AgentSpec) error {
	if r.agent != nil {
		return nil
	}
	if agent == nil || len(agent.Models) == 0 {
		return errors.New("the first step lacks its agent; save the run with kctl replay --json")
	}
	hash, err := HashSpec(*agent)
	if err == nil {
		r.agent, err = r.compile(hash, *agent)
	}
	return err
}

// check says why an event cannot follow a state.
func (r Recording) check(s *State, e events.Event) string {
	step, isStep := e.Data.(events.StepStart)
	switch {
	case s.Ended != nil:
		return "the run had ended"
	case e.Step != s.Next(e.Data, e.Time).Step:
		return "it names the wrong step"
	case isStep && step.Spec != r.agent.Hash:
		return "the agent is not the one that the step pinned"
	case s.Spec == "" && s.Cancel == nil && s.Started.Refused == "" && s.Started.Cancelled == nil && mayPrecedeFirstStep(e.Data):
		return ""
	}
	loop := r.rerun(s, e, s.claim)
	// A worker that took over may have written it, without claiming a call of its own.
	allowed := append(r.fromOutside(s, e), loop, r.rerun(s, e, events.Claim{Delivery: math.MaxUint64}))
	if s.Cancel != nil {
		allowed = append(allowed, WithoutOutput(loop))
	}
	for _, d := range allowed {
		if w, ok := d.(Append); ok && w.Data.Type() == e.Type() && bytes.Equal(canonical(w.Data), canonical(e.Data)) {
			return ""
		}
	}
	w, ok := loop.(Append)
	_, lacksAgent := loop.(LoadAgent)
	switch {
	case lacksAgent:
		return "no step has pinned an agent to decide it by, and it is not one of the events that may precede the first step"
	case !ok:
		return "the loop writes no such event here"
	case w.Data.Type() != e.Type():
		return "the loop writes " + string(w.Data.Type()) + " here"
	case requestIn(w.Data) != requestIn(e.Data):
		return fmt.Sprintf("the request that the log gives has the hash %s, and the one that was sent had %s", requestIn(w.Data), requestIn(e.Data))
	default:
		return difference(canonical(e.Data), canonical(w.Data))
	}
}

// mayPrecedeFirstStep lists the events that the loop decides from the skills and the config of the
// moment, before a step has pinned an agent. The log lacks those inputs, so such an event cannot be
// decided again, and is taken as it is. A new one of that kind must be added here.
func mayPrecedeFirstStep(data events.Data) bool {
	switch d := data.(type) {
	case events.SkillIndexed, events.SkillMatched, events.SkillLoaded, events.TimerSet, events.RunSteered:
		return true
	case events.RunEnded:
		return d.Quota != nil || d.Error != nil && d.Error.Source == events.SourcePrompt
	default:
		return false
	}
}

// rerun plays the holder of the latest hand-off, with the event as the source of all its I/O.
func (r Recording) rerun(s *State, e events.Event, claim events.Claim) Decision {
	in := Input{Now: e.Time, Handoff: s.Handoff, Claim: claim, Agent: r.agent, History: r.History, SkillPlan: &SkillPlan{}, Instructions: new("")}
	in.Steering = &Steering{For: ReadSteering{call: s.step.callStart.number}}
	switch d := e.Data.(type) {
	case events.StepStart:
		in.Claim, in.Instructions, in.Notes, in.HasCheckHook = d.Claim, &d.Instructions, d.Notes, d.Checked
	case events.LLMResponse:
		in.HasCheckHook = d.Withheld
	case events.HookResult:
		in.HasAnswerHook, in.HookOutcome = true, hookOutcomeIn(d, CheckAnswer{Attempt: s.step.callStart.number})
	case events.LLMRetry:
		in.Claim = d.Claim
	case events.RunSteered:
		in.Steering.Prompts = []events.RunSteered{d}
	case events.StepEnd:
		if d.Error == nil && d.Failure == nil { // It may have ended for a prompt, which only the next event has.
			in.Steering.Prompts = []events.RunSteered{{}}
		}
	case events.RunEnded:
		in.JoinedEnd = &d
		in.HasQuotas, in.Quota = true, &QuotaCheck{For: CheckQuota{follows: s.Last.Sequence.Number}, Exceeded: d.Quota}
	case events.ToolRewritten:
		in.HasRewriter, in.Rewritten = true, &d
	case events.SkillLoaded:
		in.SkillResult = &SkillResult{CallID: d.CallID, Skill: d.ID, Output: strings.Repeat(" ", min(max(d.Bytes, 0), 1<<26))}
	case events.ToolResult:
		in.SkillResult = &SkillResult{CallID: d.CallID, Output: d.Output}
		if d.Status != events.ToolOK {
			in.SkillResult.Err = errors.New(d.Output)
		}
	}
	for {
		switch next := Decide(s, in).(type) {
		case CallModel:
			in.Outcome = outcomeIn(e.Data)
			if in.Outcome == nil {
				return next
			}
			in.Outcome.Call = next
		case LoadPartial:
			end, _ := e.Data.(events.StepEnd)
			in.Partial = &Partial{For: next, Text: end.Partial, Usage: end.PartialUsage}
		case FindApprovalWarnings:
			request, _ := e.Data.(events.ApprovalRequested)
			in.ApprovalWarnings = &ApprovalWarnings{CallID: next.CallID, Texts: request.Warnings}
		case FindRecorded:
			in.Recorded = recordedIn(e.Data, next.CallID)
		case CheckWatches:
			in.WatchCheck = WatchCheck{CallID: next.CallID, At: e.Time}
		case ReserveRate:
			in.Reservation = &Reservation{For: next, At: e.Time}
			timer, _ := e.Data.(events.TimerSet)
			beforeItsCall := in.Outcome == nil && requestIn(e.Data) != "" // The timer is for the next call.
			if timer.Until.After(e.Time) && !beforeItsCall {
				in.Reservation.At = timer.Until
			}
		default:
			return next
		}
	}
}

// outcomeIn returns how the model call that led to an event ended, or nil.
func outcomeIn(data events.Data) *ModelOutcome {
	switch d := data.(type) {
	case events.LLMResponse:
		return &ModelOutcome{Response: d}
	case events.ContextCompacted:
		return &ModelOutcome{Response: events.LLMResponse{Text: d.Summary, Usage: d.Usage}}
	}
	f := failureIn(data)
	if f == nil {
		return nil
	}
	out := &ModelOutcome{Response: events.LLMResponse{Usage: f.Usage}, predatesRepairs: f.Repair == nil}
	if f.Fault == events.FaultProbe {
		return out
	}
	failed := &providers.Error{Fault: providers.Fault(f.Fault), RetryAfter: f.RetryAfter, Message: strings.TrimPrefix(f.Message, f.Model+": ")}
	if r := f.Repair; r != nil {
		failed.Repairable, failed.MaxTokens, failed.MaxBytes, failed.Tokens = true, r.MaxTokens, r.MaxBytes, r.Tokens
	}
	out.Err = failed
	return out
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
func (r Recording) fromOutside(s *State, e events.Event) []Decision {
	switch d := e.Data.(type) {
	case events.CancelRequested:
		return []Decision{DecideCancel(s, d)}
	case events.RunResumed:
		if s.Started.Joined != "" {
			return []Decision{DecideJoinedTurn(s)}
		}
		return []Decision{DecideTicket(s, d.Ticket)}
	case events.TimerFired:
		return []Decision{DecideTimer(s, s.Last.Sequence.Number)}
	case events.ApprovalResolved:
		if d.Correction != nil {
			return []Decision{r.correctionIn(s, e, d)}
		}
		if c := s.step.call(d.CallID); c != nil {
			return []Decision{DecideApproval(s, d, e.Time), DecideTimer(s, c.event)}
		}
	case events.ToolStart:
		if c := s.step.call(d.CallID); c != nil && c.dispatched != nil {
			tool, _ := r.agent.Tool(c.Name)
			in := CallInput{CallID: d.CallID, Idempotent: tool.Idempotent, Claim: d.Claim, Now: e.Time, WatchCheck: WatchCheck{d.CallID, e.Time}}
			if tool.Async {
				in.Job = &Job{TokenHash: d.TokenHash}
			}
			return []Decision{DecideCall(s, in)}
		}
	case events.AnswerRequested:
		return []Decision{r.requestFromTool(s, d)}
	case events.AnswerGiven:
		return []Decision{DecideAnswer(s, d, math.MaxInt)}
	case events.ToolResult:
		if d.Withdrawn {
			return []Decision{DecideWithdrawal(s, r.agent, d, math.MaxInt)}
		}
		if c := s.step.call(d.CallID); c != nil && c.dispatched != nil {
			return []Decision{r.resultOf(s, *c, d), DecideTimer(s, c.event)}
		}
	}
	return nil
}

func (r Recording) resultOf(s *State, c call, result events.ToolResult) Decision {
	tool := ToolOf(s, r.agent, c.Name)
	begun := tool.Idempotent || c.claim != nil
	switch {
	case c.dispatched.ChildRun != "" || c.dispatched.Awaits != "":
		return DecideResult(s, result, math.MaxInt)
	case tool.InLoop, tool.Client, tool.Async && result.Status == events.ToolOK, result.Name != c.Name, result.Status == events.ToolOK && !begun, result.Status == events.ToolUnknown && c.claim == nil:
		return Ack{}
	default:
		return DecideCall(s, CallInput{CallID: c.CallID, Result: &result})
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

// ErrNoStep means that a run has not taken a step, or sent no request in it.
var ErrNoStep = errors.New("there is no step")

// Request rebuilds the last request that a step of a recorded run sent, other than for a summary or a probe,
// and returns the model that it went to. It fails with [ErrNoStep] if the step sent none.
func Request(all []events.Event, step int) (events.ModelSpec, providers.Request, error) {
	r, err := OpenRecording(all)
	if err != nil {
		return events.ModelSpec{}, providers.Request{}, err
	}
	s := &State{}
	var sent *CallModel
	for _, e := range r.Log {
		s.Apply(e)
		if e.Step != step || !e.BeginsCall() || r.agent == nil {
			continue
		}
		if call, ok := buildModelCall(s, Input{Now: e.Time, Agent: r.agent, History: r.History}).(CallModel); ok && !call.IsInternal() {
			sent = &call
		}
	}
	switch {
	case sent != nil:
		return sent.Model, sent.Request, nil
	case step < 1 || step > s.step.number:
		err = fmt.Errorf("%w %d: the run has taken %d", ErrNoStep, step, s.step.number)
	default:
		err = fmt.Errorf("%w %d that sent a request: it did not get as far as its model call; replay it to see why", ErrNoStep, step)
	}
	return events.ModelSpec{}, providers.Request{}, err
}
