package loop

import (
	"cmp"
	"time"

	"github.com/keel-agents/keel/events"
)

// Progress is an event, and what the log says of all that it brings to an end. Metrics and spans are made from it.
type Progress struct {
	Event, First events.Event
	// Known says that the run's agent is in a config, and is not only a name in a prompt.
	Known bool
	// Attempt is the model call that the event ends, if any.
	Attempt *Attempt
	// StepBegan and Calls are set for step.end.
	StepBegan time.Time
	Calls     []SettledCall
}

// Work names a model or tool call within its run, the same in every process.
type Work struct {
	// Attempt is the number of the event that began a model call.
	Attempt int
	// Call is a tool call's id.
	Call string
}

// Attempt is one call to a model.
type Attempt struct {
	Work
	Model string
	Began time.Time
	// Fault is empty if the model answered. Otherwise it is a provider's fault, or
	// "failed", "cancelled", "interrupted" or [events.FaultProbe].
	Fault   string
	Message string
	Usage   events.Usage
}

// SettledCall is a tool call that has its result.
type SettledCall struct {
	events.ToolCall
	CallTimes
	// Known says that the agent has a tool of that name, which a model may have made up.
	Known    bool
	Approval *events.ApprovalResolved
	Result   events.ToolResult
}

// CallTimes is when a call's events were stored. One that it never had is zero.
type CallTimes struct {
	Asked, Answered, Dispatched, Ended time.Time
}

// NewProgress describes an event, given the state that it follows. The agent may be nil, and
// is read only for step.end. Known is set only once a step has pinned the agent.
func NewProgress(s *State, e events.Event, agent *PinnedAgent) Progress {
	p := Progress{Event: e, First: s.First, Known: s.Spec != "", Attempt: attemptEndedBy(s, e.Data)}
	if _, ends := e.Data.(events.StepEnd); ends {
		p.StepBegan, p.Calls = s.step.began, settledCalls(s, agent)
	}
	return p
}

// attemptEndedBy returns the model call that an event ends, or nil.
func attemptEndedBy(s *State, data events.Data) *Attempt {
	if !s.step.calling {
		return nil
	}
	var failure *events.Failure
	var usage events.Usage
	fault, model := "interrupted", s.step.model
	switch d := data.(type) {
	case events.LLMResponse:
		fault, usage = "", d.Usage
	case events.ContextCompacted:
		fault, usage = "", d.Usage
		if d.Request == "" {
			return nil // A trim calls no model.
		}
		model = cmp.Or(d.Model, model)
	case events.LLMRetry:
		failure = d.Failure
	case events.TimerSet:
		failure = d.Failure
		if failure == nil && d.ReservedFor != "" && d.ReservedFor != model {
			return nil // It only waits for memory.model's rate limit.
		}
	case events.StepEnd:
		failure, fault, usage = d.Failure, "cancelled", d.PartialUsage
		if failure == nil && s.Cancel == nil {
			return nil // The step ended before a call could be made.
		}
	default:
		return nil
	}
	attempt := &Attempt{Work: Work{Attempt: s.step.callStart.number}, Model: model, Began: s.step.callStart.at, Fault: fault, Usage: usage}
	switch {
	case failure != nil:
		attempt.Model = failure.Model
		attempt.Fault, attempt.Message, attempt.Usage = cmp.Or(failure.Fault, "failed"), failure.Message, failure.Usage
	case fault == "interrupted" && s.Last.Type() == events.TypeContextCompacted:
		return nil // It only waits for its reservation under a rate limit.
	}
	return attempt
}

func settledCalls(s *State, agent *PinnedAgent) []SettledCall {
	var settled []SettledCall
	for _, c := range s.step.calls {
		if c.result == nil {
			continue
		}
		known := c.dispatched != nil || c.approval != nil
		if !known && agent != nil {
			_, known = agent.Tool(c.Name)
		}
		settled = append(settled, SettledCall{ToolCall: c.ToolCall, CallTimes: c.times, Known: known, Approval: c.verdict, Result: *c.result})
	}
	return settled
}
