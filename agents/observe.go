package agents

import (
	"cmp"
	"context"

	"github.com/keel-agents/keel/events"
)

// watch tells an observer of a worker's appends.
type watch struct {
	observer Observer
	catalog  *Catalog
	pins     *pins
}

// progress describes an event, from the state that it follows.
func (w *watch) progress(s *state, e events.Event) Progress {
	p := Progress{Event: e, First: s.first, Known: s.spec != "", Attempt: s.attemptEndedBy(e.Data)}
	if !p.Known {
		_, p.Known = w.catalog.agent(e.Agent)
	}
	if _, ends := e.Data.(events.StepEnd); ends {
		agent, _ := w.pins.cache.Get(s.spec)
		p.StepBegan, p.Calls = s.step.began, s.settledCalls(agent)
	}
	return p
}

func (w *watch) tell(stored ...Progress) {
	for _, p := range stored {
		w.observer.Stored(p)
	}
}

func (w *Worker) enter(ctx context.Context, first events.Event, work Work) (context.Context, string) {
	if w.config.Observer == nil {
		return ctx, first.TraceParent
	}
	return w.config.Observer.Enter(ctx, first, work)
}

func (s *state) attemptEndedBy(data events.Data) *Attempt {
	if !s.step.calling {
		return nil
	}
	var failure *events.Failure
	var usage events.Usage
	fault := "interrupted"
	switch d := data.(type) {
	case events.LLMResponse:
		fault, usage = "", d.Usage
	case events.ContextCompacted:
		fault, usage = "", d.Usage
		if d.Request == "" {
			return nil // A trim calls no model.
		}
	case events.LLMRetry:
		failure = d.Failure
	case events.TimerSet:
		failure = d.Failure
	case events.StepEnd:
		if failure, fault = d.Failure, "cancelled"; failure == nil && s.cancel == nil {
			return nil // The step ended before a call could be made.
		}
	default:
		return nil
	}
	attempt := &Attempt{Work: Work{Attempt: s.step.call.number}, Model: s.step.model, Began: s.step.call.at, Fault: fault, Usage: usage}
	switch {
	case failure != nil:
		attempt.Fault, attempt.Message, attempt.Usage = cmp.Or(failure.Fault, "failed"), failure.Message, failure.Usage
	case fault == "interrupted" && s.last.Type() == events.TypeContextCompacted:
		return nil // It only waits for its turn under a rate limit.
	}
	return attempt
}

func (s *state) settledCalls(agent *pinned) []SettledCall {
	var settled []SettledCall
	for _, c := range s.step.calls {
		if c.result == nil {
			continue
		}
		known := c.release != nil || c.request != nil
		if !known && agent != nil {
			_, known = agent.tool(c.Name)
		}
		settled = append(settled, SettledCall{ToolCall: c.ToolCall, CallTimes: c.times, Known: known, Approval: c.answer, Result: *c.result})
	}
	return settled
}
