package agents

import (
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// callInput is what the holder of a tool.call knows that the log does not.
type callInput struct {
	id         string
	idempotent bool
	claim      events.Claim
	// unserved, if set, says why no process can run the call.
	unserved string
	// result is set once this delivery has run the tool.
	result *events.ToolResult
}

// decideCall says what the holder of a tool.call does next.
func (s *state) decideCall(in callInput) decision {
	switch c := s.call(in.id); {
	case c == nil || c.result != nil:
		return rest{}
	case in.result != nil:
		return write{*in.result}
	case s.cancel != nil:
		return rest{} // The loop closes the call.
	case c.claim == nil && in.unserved != "":
		return write{c.interrupted(in.unserved)}
	case in.idempotent:
		return callTool{*c}
	case c.claim == nil:
		return write{events.ToolStart{CallID: c.CallID, Name: c.Name, Claim: in.claim}}
	case *c.claim == in.claim:
		return callTool{*c}
	case c.claim.Delivery > in.claim.Delivery:
		return yield{}
	default:
		return write{c.interrupted("the worker that ran it stopped")}
	}
}

// decideTimer says what follows when the timer that an event set is due.
func (s *state) decideTimer(number int) decision {
	if s.waiting && s.last.Sequence.Number == number {
		return write{events.TimerFired{}}
	}
	for _, c := range s.step.calls {
		switch {
		case c.event != number || c.due().IsZero() || s.cancel != nil:
		case c.awaitsApproval():
			return write{events.ApprovalResolved{CallID: c.CallID, By: "keel", Reason: "nobody answered before it expired"}}
		case c.release.Awaits != "":
			return write{c.ends(events.ToolError, "The wait timed out: no matching event came.")}
		default:
			return write{c.ends(events.ToolOK, "Slept until "+c.due().Format(time.RFC3339)+".")}
		}
	}
	return rest{} // The run no longer waits for it.
}

// decideCancel says what follows from a request to cancel.
func (s *state) decideCancel(request events.CancelRequested) decision {
	switch {
	case s.cancel != nil:
		return rest{}
	case s.ended != nil:
		return refuse{bus.ErrEnded}
	default:
		return write{request}
	}
}

// decideReport says what follows when a sub-agent has ended, or an awaited event has come.
func (s *state) decideReport(result events.ToolResult, limit int) decision {
	c := s.call(result.CallID)
	if c == nil || c.result != nil {
		return rest{}
	}
	result.Name, result.Output = c.Name, text.Cut(result.Output, limit)
	return write{result}
}
