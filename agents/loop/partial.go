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
	return Append{end}
}

// withCutNote tells the model where an answer was cut, so that it does not take it for a whole one.
func withCutNote(m events.Message) events.Message {
	if m.Cut {
		m.Text += "\n[This answer was cut off here, before its end.]"
	}
	return m
}
