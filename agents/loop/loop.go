// Package loop decides what an agent's run does next. It does no I/O, reads no clock and
// draws no random number, so the same log always leads to the same decision. That is
// what lets any worker take over a run, and lets a recorded run be verified and forked.
//
// A run is its log of events. [State.Apply] folds the log into a [State], and [Decide]
// turns that into one [Decision]: an event to append, or I/O whose outcome the caller
// passes back in the next [Input]. The caller is the worker in package agents.
//
// Begin with [Decide] in this file, and the scenarios in testdata, which show it at work.
//
//	decisions.go   what goes in and what comes out
//	state.go       the fold; step.go is its part for the latest step and that step's calls
//	agent.go       the pinned agent
//	modelcall.go   a step's model call: retries and fallbacks; ratelimit.go spaces the attempts
//	partial.go     the text that is kept of an answer that was cut off
//	toolcalls.go   a step's tool calls: checks, approvals, and running each at most once
//	correction.go  an approval with other arguments; voiding.go withdraws one that has gone stale
//	looptools.go   the tools that the loop answers itself: sleep, todo, waits and sub-agents
//	answers.go     calls that wait for an answer; jobs.go and clienttools.go have two kinds of them
//	skills.go      the skills that a run may use, and the one that its prompt matches
//	hooks.go       a hook answers the prompt, or checks the model's answer
//	signals.go     what comes from outside: timers, approvals, cancels, results and tickets
//	steering.go    the later prompts that join a run under way
//	request.go     the request that a model is sent
//	repair.go      changing a request that was refused; learned.go is what the session keeps of that
//	compaction.go  keeping a request within the window; summary.go asks for the summary
//	usage.go       budgets, and what a run has spent; quota.go stops it at a quota
//	session.go     the turn that a run adds to its session
//	progress.go    what metrics and spans are made from
//	verify.go      replaying a recorded run, which the rest build on
//	compare.go     how a recorded run would differ under another config; describe.go has what is compared
//	rerun.go       going on from that difference, with no tools; rerun_calls.go finds their results in logged.go's calls
//	fork.go        forks and retries; recorded.go answers a fork's calls from the original's log
package loop

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
)

// Decide says what a run does next. It is asked by the worker that was delivered a
// hand-off, which is an event that gives the run to the loop, such as run.started or
// tool.result. The worker asks again after each decision, until one is [Ack], [Park],
// [TakeTicket], [Finish] or [Yield].
//
// A run is a series of steps. Each calls the model, and then the tools that the model
// asked for. The run ends after a step in which the model asked for none.
func Decide(s *State, in Input) Decision {
	switch {
	// Is it for this delivery to move the run?
	case in.Handoff != s.Handoff:
		return Ack{} // Otherwise each of several parallel results would begin the next step.
	case s.Ended != nil:
		return Finish{HadWaits: s.waits.any, Timer: s.timer.TimerSet}
	case isSuperseded(s, in):
		return Yield{}

	// Does anything keep the run from working?
	case s.Cancel != nil:
		return keepPartial(s, in, windDown(s))
	case s.Started.Cancelled != nil: // It was cancelled while it was queued.
		return Append{*s.Started.Cancelled}
	case s.Started.Quota != nil:
		return endOverQuota(s, s.Started.Quota)
	case s.Started.Refused != "":
		return rejectPrompt(s, s.Started.Refused)
	case s.Started.Joined != "":
		return decideJoined(s, in)
	case s.timer.pending:
		return Park{Timers: []Timer{{s.Last.Sequence.Number, s.timer.Until}}}
	case s.Spec == "" && in.AgentErr != nil:
		return rejectPrompt(s, in.AgentErr.Error())
	case in.Agent == nil, s.Spec != "" && s.Spec != in.Agent.Hash:
		return LoadAgent{s.Spec}
	case in.Agent.MaxRunning > 0 && !s.slot.held && !s.isIdle():
		return TakeTicket{s.slot.releasedAt}

	// The work: call the model, run its tool calls, and then end or take another step.
	case s.step.open && s.step.response == nil:
		return keepPartial(s, in, decideModelCall(s, in))
	case s.step.open && s.step.awaitsCheck():
		return decideCheck(s, in)
	case s.step.open:
		return decideToolCalls(s, in)
	case s.step.number == 0 && s.step.hooked == nil:
		return beforeFirstStep(s, in)
	default:
		return afterStep(s, in)
	}
}

// isSuperseded reports whether another delivery of the hand-off has taken the model call
// over. If the earlier one took it back, a worker that was only frozen and its successor
// would trade the call for ever.
func isSuperseded(s *State, in Input) bool {
	return s.claim.Delivery > in.Claim.Delivery || in.Outcome != nil && s.claim != in.Claim
}

// beforeFirstStep checks the prompt, logs the run's skills, and starts the first step unless a hook answers.
func beforeFirstStep(s *State, in Input) Decision {
	if next := checkPromptState(s, in.History); next != nil {
		return next
	}
	if next := logSkills(s, in.SkillPlan, in.Now); next != nil {
		return next
	}
	if err := checkPrompt(s, in.Agent); err != nil {
		return rejectPrompt(s, err.Error())
	}
	if next := offerToHooks(s, in); next != nil {
		return next
	}
	if next := takeSteering(s, in); next != nil {
		return next
	}
	if in.Instructions == nil {
		return ReadInstructions{}
	}
	return startStep(s, in, events.StepStart{Instructions: *in.Instructions, Notes: in.Notes})
}

// afterStep ends the run, or starts its next step.
func afterStep(s *State, in Input) Decision {
	var next events.StepStart
	var answered *events.RunEnded
	response, wasLast := s.step.response, s.step.number >= in.Agent.MaxSteps
	switch {
	case s.step.err != nil:
		return endRun(s, events.RunEnded{Status: events.StatusError, Error: s.step.err})
	case s.Started.Compact && exhaustedLimit(s, in.Agent) == "":
		return endRun(s, events.RunEnded{Status: events.StatusCompleted})
	case response == nil: // Between attempts, a prompt came to steer the run, or the budget ran out, which startStep reports.
	case len(response.ToolCalls) == 0:
		ended, fault := judgeAnswer(s, in.Agent)
		switch {
		case fault != nil && !s.transcript.corrected && !wasLast:
			next.Repair = fmt.Sprintf("Your answer was not accepted: %v. Answer again, with only JSON that is valid against the schema.", fault)
		case ended.Status != events.StatusCompleted, wasLast, s.step.number == 0: // At 0 a hook answered, and no step has begun.
			return endRun(s, ended)
		default:
			answered = &ended
		}
	case wasLast:
		return endRun(s, events.RunEnded{Status: events.StatusMaxSteps})
	}
	if steer := takeSteering(s, in); steer != nil {
		return steer
	}
	if answered != nil && len(s.steering.unanswered) == 0 {
		return endRun(s, *answered)
	}
	return startStep(s, in, next)
}

// startStep completes a step.start and appends it, if the budget, the quotas and the rate limit allow.
func startStep(s *State, in Input, start events.StepStart) Decision {
	if limit := exhaustedLimit(s, in.Agent); limit != "" {
		return endRun(s, events.RunEnded{Status: events.StatusOverBudget, Spent: limit})
	}
	if next := checkQuota(s, in); next != nil {
		return next
	}
	model := modelsInOrder(s, in.Agent)[0]
	start.Spec, start.Model, start.Claim = in.Agent.Hash, model.Name(), in.Claim
	start.Checked = needsCheck(s, in)
	return throttle(s, in, model, nil, start)
}

func endStep(s *State) Decision {
	return Append{events.StepEnd{Usage: s.step.usage, Error: s.step.err}}
}

// endRun completes a run.ended with the run's totals and its last text, and appends it.
func endRun(s *State, ended events.RunEnded) Decision {
	ended.Usage, ended.UnknownCalls = s.spent.usage, s.unknownCalls
	if s.step.partial != "" {
		ended.Output, ended.Cut = s.step.partial, true
	}
	if s.step.response != nil {
		ended.Output = s.step.response.Text
	}
	return Append{ended}
}

// rejectPrompt ends a run whose prompt cannot be run.
func rejectPrompt(s *State, message string) Decision {
	return endRun(s, events.RunEnded{Status: events.StatusError, Error: &events.Error{Source: events.SourcePrompt, Message: message}})
}

// windDown ends a cancelled run. It first gives each open call a result, since a provider
// would refuse every later request of a session that had a call without one.
func windDown(s *State) Decision {
	if !s.step.open {
		return endRun(s, cancelledEnding(s))
	}
	children := false
	for _, c := range s.step.calls {
		switch {
		case c.result != nil:
		case c.dispatched != nil && c.dispatched.ChildRun != "":
			children = true // It is cancelled in turn, and reports what it spent.
		default:
			return Append{cancelledResult(s, c)}
		}
	}
	if children {
		return parkCalls(s)
	}
	return endStep(s)
}

// cancelledResult is the result of a call that is still open when its run is wound down.
func cancelledResult(s *State, c call) events.ToolResult {
	if c.hasFinalAnswer() {
		return c.answered()
	}
	if !s.Cancel.Damaged {
		return c.interrupted(ErrCancelled.Error())
	}
	if c.claim == nil && c.dispatched != nil && !c.dispatched.Waits() {
		c.claim = &events.Claim{} // Its tool.start may be what was lost.
	}
	return c.interrupted(s.Cancel.Reason)
}

// cancelledEnding is how a run ends once it is wound down: with an error if it was aborted.
func cancelledEnding(s *State) events.RunEnded {
	if !s.Cancel.Damaged {
		return events.RunEnded{Status: events.StatusCancelled}
	}
	return events.RunEnded{Status: events.StatusError, Error: &events.Error{Source: events.SourceEngine, Message: "the run cannot go on, since " + s.Cancel.Reason}}
}

// ErrCancelled is why the calls of a cancelled run end.
var ErrCancelled = errors.New("the run was cancelled")

// checkPrompt says why the agent cannot run the prompt, or returns nil.
func checkPrompt(s *State, agent *PinnedAgent) error {
	if source := outputSchema(s, agent); source != nil {
		if _, err := expr.CompileSchema(source); err != nil {
			return fmt.Errorf("the output_schema is %w", err)
		}
	}
	if err := checkClientTools(s, agent); err != nil {
		return err
	}
	if budgetOf(s, agent).Dollars > 0 {
		if err := CheckPrice(agent.Models[0]); err != nil {
			return err
		}
	}
	if model := agent.Models[0]; lacksVision(model) && slices.ContainsFunc(s.Started.Attachments, isImage) {
		return errors.New("the model " + model.Name() + " takes no images; use another, or set vision: true for it under models")
	}
	return nil
}

// outputSchema is the prompt's schema, or else the matched skill's, or else the agent's. It may be nil.
func outputSchema(s *State, agent *PinnedAgent) json.RawMessage {
	if s.Started.OutputSchema != nil {
		return s.Started.OutputSchema
	}
	if s.skills.matched != nil && s.skills.matched.OutputSchema != nil {
		return s.skills.matched.OutputSchema
	}
	return agent.OutputSchema
}

// judgeAnswer says how the run ends if its last response is the answer. The fault is set
// if the answer fails the output schema, which asking again might correct.
func judgeAnswer(s *State, agent *PinnedAgent) (ended events.RunEnded, fault error) {
	failed := func(message string) events.RunEnded {
		return events.RunEnded{Status: events.StatusError, Error: &events.Error{Source: events.SourceProvider, Message: message}}
	}
	response := s.step.response
	switch response.Finish {
	case events.FinishLength:
		return failed("the answer was cut off at the model's output limit; raise max_output_tokens, or ask for less"), nil
	case events.FinishFiltered:
		return failed(response.StopDetails.Explain("the provider filtered or refused the answer")), nil
	}
	result, fault := resultOf(outputSchema(s, agent), response.Text)
	if fault != nil {
		return failed("the answer is not valid against output_schema: " + fault.Error()), fault
	}
	return events.RunEnded{Status: events.StatusCompleted, Result: result}, nil
}

// resultOf returns an answer as JSON, and why that is not valid against a schema. With no schema it returns neither.
func resultOf(schema json.RawMessage, answer string) (json.RawMessage, error) {
	if schema == nil {
		return nil, nil
	}
	validator, err := expr.CompileSchema(schema)
	if err != nil {
		return nil, err
	}
	result := stripCodeFence(answer)
	return result, validator.Validate(result)
}

// stripCodeFence takes JSON out of the Markdown code block that models like to put it in.
func stripCodeFence(answer string) json.RawMessage {
	_, block, fenced := strings.Cut(answer, "```")
	if end := strings.LastIndex(block, "```"); fenced && end >= 0 && !json.Valid([]byte(answer)) {
		answer = strings.TrimPrefix(strings.TrimPrefix(block[:end], "json"), "JSON")
	}
	return json.RawMessage(strings.TrimSpace(answer))
}
