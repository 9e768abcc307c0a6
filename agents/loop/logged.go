package loop

import (
	"encoding/json"
	"time"

	"github.com/keel-agents/keel/events"
)

// LoggedCall is a tool call in a log, with all that became of it. A pointer is nil if there is no such event.
type LoggedCall struct {
	// ToolCall is the call as the model made it.
	events.ToolCall
	Step      int
	Rewritten *events.ToolRewritten
	Approval  *events.ApprovalRequested
	Verdict   *events.ApprovalResolved
	// Dispatched is its tool.call, which has the arguments that the tool got.
	Dispatched *events.ToolCall
	Result     *events.ToolResult
	// Cancelled says that a cancel ended it, so that Result is not the tool's own.
	Cancelled bool
}

// CallsIn returns the tool calls of a log, in the order in which the model made them.
func CallsIn(log []events.Event) []LoggedCall {
	var all []LoggedCall
	var s State
	cancelled := map[string]bool{}
	for i, e := range log {
		s.Apply(e)
		if result, ok := e.Data.(events.ToolResult); ok && s.Cancel != nil && result.Status != events.ToolOK {
			cancelled[result.CallID] = true
		}
		if closes := e.Type() == events.TypeStepEnd || i == len(log)-1 && s.step.open; !closes {
			continue
		}
		for _, c := range s.step.calls {
			all = append(all, LoggedCall{
				ToolCall: c.ToolCall, Step: s.step.number, Rewritten: c.rewritten, Approval: c.approval, Verdict: c.verdict,
				Dispatched: c.dispatched, Result: c.result, Cancelled: cancelled[c.CallID],
			})
		}
	}
	return all
}

// FinalArguments returns the arguments that the tool got, or would have got if it had been approved, or else the model's.
func (c LoggedCall) FinalArguments() json.RawMessage {
	switch {
	case c.Dispatched != nil:
		return c.Dispatched.Arguments
	case c.Approval != nil:
		return c.Approval.Arguments
	default:
		return c.Arguments
	}
}

// hasOwnResult reports whether the log has what the tool itself gave, or that nobody knows.
func (c LoggedCall) hasOwnResult() bool {
	return c.Dispatched != nil && c.Result != nil && !c.Cancelled && !c.Result.Withdrawn
}

// SpentIn returns what a log's own model calls consumed, without its sub-agents', and the time that
// it spent in model and tool calls.
func SpentIn(log []events.Event) (events.Usage, time.Duration) {
	var s State
	for _, e := range log {
		if result, ok := e.Data.(events.ToolResult); ok {
			result.Usage = events.Usage{}
			e.Data = result
		}
		s.Apply(e)
	}
	return s.spent.usage, s.spent.worked
}
