package agents

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// onControl handles a request to cancel a run, or to approve, deny or answer a call. Every worker hears
// each request, so that a frozen one loses none, and the guarded append lets only one act on it.
func (w *Worker) onControl(c bus.Control) error {
	if err := c.Caller.Check(); err != nil {
		return fmt.Errorf("%w: %w", bus.ErrBadControl, err)
	}
	c.By = cmp.Or(c.By, c.Caller.String())
	r := w.run(c.Run)
	r.invalidate()
	if s, err := r.read(w.lifetime); err == nil && s.Started.Joined != "" && s.Ended == nil {
		c.Run = s.Started.Joined // That is where the prompt's work is done.
		return w.onControl(c)
	}
	decide, err := w.decisionFor(r, &c)
	if err != nil {
		return err
	}
	var foreign bool
	next, _, err := r.advance(w.lifetime, func(s *loop.State, now time.Time) loop.Decision {
		foreign = s.First.Agent != c.Agent
		if foreign {
			return loop.Ack{}
		}
		return decide(s, now)
	})
	if foreign {
		return bus.ErrUnknownRun // Permission to control one agent's runs reaches no other's.
	}
	if refused, ok := next.(loop.Refuse); ok {
		return refusalError(refused, c)
	}
	return err
}

// decisionFor returns the loop's decision on a request. It fills in the request's call, if that names none.
func (w *Worker) decisionFor(r *run, c *bus.Control) (decideFunc, error) {
	if c.Verb != bus.Answer && (c.Output != nil || c.Error != "" || c.Token != "") {
		return nil, fmt.Errorf("%w: output, error and token are only for answer", bus.ErrBadControl)
	}
	if c.Verb != bus.Approve && c.Arguments != nil {
		return nil, fmt.Errorf("%w: only approve takes arguments", bus.ErrBadControl)
	}
	switch c.Verb {
	case bus.Cancel:
		return w.decideCancel(r, c)
	case bus.Approve, bus.Deny:
		return w.decideApproval(r, c)
	case bus.Answer:
		return w.decideAnswer(r, c)
	default:
		return nil, fmt.Errorf("%w: the subject must end in cancel, approve, deny or answer", bus.ErrBadControl)
	}
}

func (w *Worker) decideCancel(r *run, c *bus.Control) (decideFunc, error) {
	cancel := events.CancelRequested{By: c.By, Reason: c.Reason, Caller: c.Caller}
	_, err := r.read(w.lifetime)
	if errors.Is(err, bus.ErrUnknownRun) {
		err = w.startCancelled(r, c.Agent, cancel)
	}
	return func(s *loop.State, _ time.Time) loop.Decision { return loop.DecideCancel(s, cancel) }, err
}

func (w *Worker) decideApproval(r *run, c *bus.Control) (decideFunc, error) {
	err := w.fillInCall(r, c, loop.PendingApprovals)
	answer := events.ApprovalResolved{CallID: c.CallID, Approved: c.Verb == bus.Approve, By: c.By, Reason: c.Reason, Caller: c.Caller, Request: c.ID}
	if c.Arguments != nil && err == nil {
		answer.Correction = &events.Correction{Arguments: c.Arguments}
		return w.decideCorrection(r, c.Agent, answer)
	}
	return func(s *loop.State, now time.Time) loop.Decision { return loop.DecideApproval(s, answer, now) }, err
}

// fillInCall gives a request that names no call the one that was pending when it was first heard, if there was just
// one. The first worker's choice is stored, or a slow one could apply the request to the run's next call.
func (w *Worker) fillInCall(r *run, c *bus.Control, pending func(*loop.State, time.Time) []string) error {
	if c.CallID != "" {
		return nil
	}
	only := ""
	_, _, err := r.advance(w.lifetime, func(s *loop.State, now time.Time) loop.Decision {
		if open := pending(s, now); len(open) == 1 {
			only = open[0]
		}
		return loop.Ack{}
	})
	if err != nil {
		return err
	}
	c.CallID, err = w.store.SetOnce(w.lifetime, c.ID, only)
	return err
}

// refusalError words a refusal as the error that the bus sends back.
func refusalError(refused loop.Refuse, c bus.Control) error {
	notWaiting := bus.ErrNotWaiting
	if c.Verb == bus.Answer {
		notWaiting = bus.ErrNoAnswerWanted
	}
	switch refused.Reason {
	case loop.RunEnded:
		return bus.ErrEnded
	case loop.SeveralWaiting:
		return fmt.Errorf("%w: %s; name one of %s", bus.ErrBadControl, refused.Reason, strings.Join(refused.Pending, ", "))
	case loop.Unfit, loop.BadCorrection:
		return fmt.Errorf("%w: %s: %s", bus.ErrBadControl, refused.Reason, text.Line(refused.Detail, 2000))
	case loop.NoneWaiting:
		return fmt.Errorf("the run is %w", notWaiting)
	default:
		return fmt.Errorf("the call %s is %w: %s", text.Line(c.CallID, 80), notWaiting, refused.Reason)
	}
}
