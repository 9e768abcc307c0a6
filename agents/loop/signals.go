package loop

import (
	"slices"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// These decide on what reaches a run from outside. Any worker may ask, whether or not it holds
// the hand-off. Each returns at most one event to append, which is itself a hand-off, and [Ack]
// once that is in the log. So a signal that comes twice changes nothing the second time.

// DecideTimer says what follows when the [Timer] of the event with a number is due.
func DecideTimer(s *State, number int) Decision {
	if s.timer.pending && s.Last.Sequence.Number == number {
		return Append{events.TimerFired{}}
	}
	for _, c := range s.step.calls {
		switch {
		case c.event != number || c.deadline().IsZero() || s.Cancel != nil:
		case c.awaitsApproval():
			return Append{events.ApprovalResolved{CallID: c.CallID, By: "keel", Reason: "nobody answered before it expired"}}
		case c.awaitsAnswer():
			return Append{c.unanswered()}
		case c.dispatched.Awaits != "":
			return Append{c.newResult(events.ToolError, "The wait timed out: no matching event came.")}
		default:
			return Append{c.newResult(events.ToolOK, "Slept until "+c.deadline().Format(time.RFC3339)+".")}
		}
	}
	return Ack{} // The run no longer waits for it.
}

// WaitsEndingAt returns the open waits that the timer of the event with a number would time out.
func WaitsEndingAt(s *State, number int) []Wait {
	var waits []Wait
	for _, c := range s.step.calls {
		if c.event == number && c.isRunning() && c.dispatched.Awaits != "" {
			waits = append(waits, waitOf(s, c))
		}
	}
	return waits
}

// DecideApproval says what follows from a person's answer. One that names no call is
// refused: the caller first fills in the only one of [PendingApprovals], if there is just one.
func DecideApproval(s *State, answer events.ApprovalResolved, now time.Time) Decision {
	if refused := checkAddressed(s, answer.CallID, answer.Request, PendingApprovals(s, now)); refused != nil {
		return refused
	}
	return Append{answer}
}

// checkAddressed returns nil if a request to approve, deny or answer a call is new, and is for one of those that are pending.
func checkAddressed(s *State, callID, request string, pending []string) Decision {
	switch {
	case slices.Contains(s.controlRequests, request):
		return Ack{} // Another worker heard the same request.
	case callID == "" && len(pending) > 1:
		return Refuse{Reason: SeveralWaiting, Pending: pending}
	case callID == "":
		return Refuse{Reason: NoneWaiting, Pending: pending}
	case slices.Contains(pending, callID):
		return nil
	case slices.Contains(s.transcript.callIDs, callID):
		return Refuse{Reason: NotWaiting, Pending: pending}
	default:
		return Refuse{Reason: NoSuchCall, Pending: pending}
	}
}

// PendingApprovals returns the ids of the calls that can be approved or denied now.
func PendingApprovals(s *State, now time.Time) []string {
	var open []string
	for _, c := range s.step.calls {
		if c.awaitsApproval() && !c.expiredBy(now) && s.Cancel == nil {
			open = append(open, c.CallID)
		}
	}
	return open
}

// DecideCancel says what follows from a request to cancel. It is refused if the run has ended uncancelled.
func DecideCancel(s *State, request events.CancelRequested) Decision {
	switch {
	case s.Cancel != nil:
		return Ack{}
	case s.Ended != nil:
		return Refuse{Reason: RunEnded}
	default:
		return Append{request}
	}
}

// DecideResult says what follows when a sub-agent has ended, or an awaited event has come.
// The output is cut to limit bytes.
func DecideResult(s *State, result events.ToolResult, limit int) Decision {
	c := s.step.call(result.CallID)
	if c == nil || c.result != nil {
		return Ack{}
	}
	result.Name, result.Output = c.Name, text.Cut(result.Output, limit)
	return Append{result}
}

// DecideTicket says what the worker that was delivered one of the run's tickets does next:
// give the run its slot, [HoldTicket] while the run works, or [Ack] to free the slot.
func DecideTicket(s *State, ticket uint64) Decision {
	switch {
	case s.Ended != nil:
		return Ack{}
	case s.slot.held && s.slot.ticket == ticket:
		return HoldTicket{}
	case s.slot.held, s.Cancel != nil, s.isIdle(), s.step.calling:
		return Ack{}
	default:
		return Append{events.RunResumed{Ticket: ticket}}
	}
}

// DecideDamage aborts a run whose log has gaps, since it cannot know what it has already done.
// It must be asked before any other decision, and returns nil for a sound run.
func DecideDamage(s *State) Decision {
	if s.damage == "" || s.Ended != nil {
		return nil
	}
	return Abort(s.damage)
}

// Abort returns the decision that winds a run down as a cancel does, but ends it with an error.
// Its event is a hand-off, so it also revives a run whose last hand-off was lost.
func Abort(reason string) Decision {
	return Append{events.CancelRequested{By: "keel", Reason: reason, Damaged: true}}
}
