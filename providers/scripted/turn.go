package scripted

import (
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

// Turn is the latest prompt, and what has come of it.
type Turn struct {
	Prompt string
	// Tools is the names of those that the model is offered.
	Tools []string
	// Results is the tools' messages since the prompt, in order.
	Results []events.Message
}

// Last returns the latest result. Its Name is "" if there is none yet.
func (t Turn) Last() events.Message {
	if len(t.Results) == 0 {
		return events.Message{}
	}
	return t.Results[len(t.Results)-1]
}

// Result returns a tool's latest result. Its Name is "" if there is none yet.
func (t Turn) Result(tool string) events.Message {
	for _, m := range slices.Backward(t.Results) {
		if m.Name == tool {
			return m
		}
	}
	return events.Message{}
}

func turnOf(req providers.Request) (turn Turn) {
	for _, tool := range req.Tools {
		turn.Tools = append(turn.Tools, tool.Name)
	}
	for _, m := range sincePrompt(req) {
		switch {
		case m.IsPrompt():
			turn.Prompt = m.Text
		case m.Role == events.RoleTool:
			turn.Results = append(turn.Results, m)
		}
	}
	return turn
}
