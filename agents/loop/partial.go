package loop

import (
	"strings"

	"github.com/keel-agents/keel/events"
)

// keepPartial completes a decision that ends a step with no response, after a cancel or a
// failure. It adds the text that had been streamed: the user has seen it, and may refer to it.
// Any other decision is returned as it is.
func keepPartial(s *State, in Input, next Decision) Decision {
	appended, _ := next.(Append)
	end, ends := appended.Data.(events.StepEnd)
	if !ends || s.step.response != nil || s.HasGaps {
		return next
	}
	load := LoadPartial{Follows: s.step.callStart.number}
	if in.Partial == nil || in.Partial.For != load {
		return load
	}
	if strings.TrimSpace(in.Partial.Text) != "" {
		end.Partial = in.Partial.Text
	}
	if usage := in.Partial.Usage; usage != (events.Usage{}) {
		end.PartialUsage, end.Usage = usage, end.Usage.Plus(usage)
	}
	return Append{end}
}

// WithoutOutput returns a decision without the model's text, if it ends a step or a run. It lets a
// run that is being wound down end in a store that refuses events of that size.
func WithoutOutput(next Decision) Decision {
	appended, _ := next.(Append)
	switch d := appended.Data.(type) {
	case events.StepEnd:
		d.Partial = ""
		return Append{d}
	case events.RunEnded:
		d.Output = ""
		return Append{d}
	default:
		return next
	}
}

// CancelledUsage estimates what a model call had consumed when a cancel cut it off, from the text that it
// had streamed. It is zero if no call was under way: one that failed has its usage in its failure.
func CancelledUsage(s *State, agent *PinnedAgent, history *events.View, streamed string) events.Usage {
	if s.Cancel == nil || !s.step.calling {
		return events.Usage{}
	}
	model := agent.Models[latestModel(s, agent)]
	req := newRequestBuilder(s, agent, model, history).request()
	return new(UsageMeter).Usage(model, req, events.LLMResponse{Text: streamed}, ErrCancelled)
}

// withCutNote tells the model where an answer was cut, so that it does not take it for a whole one.
func withCutNote(m events.Message) events.Message {
	if m.Cut {
		m.Text += "\n[This answer was cut off here, before its end.]"
	}
	return m
}
