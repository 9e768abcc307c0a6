package agents

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

var errCancelled = errors.New("the run was cancelled")

func (w *Worker) onControl(c bus.Control) error {
	cancel := events.CancelRequested{By: c.By, Reason: c.Reason}
	answer := events.ApprovalResolved{CallID: c.CallID, Approved: c.Verb == bus.Approve, By: c.By, Reason: c.Reason, Request: c.ID}
	if c.Verb != bus.Cancel && c.Verb != bus.Approve && c.Verb != bus.Deny {
		return fmt.Errorf("%w: the subject must end in cancel, approve or deny", bus.ErrBadControl)
	}
	r := w.run(c.Run)
	r.distrust()
	_, err := r.read(w.life)
	if errors.Is(err, bus.ErrUnknownRun) && c.Verb == bus.Cancel {
		err = w.startCancelled(r, c.Agent, cancel)
	}
	if err == nil && c.Verb != bus.Cancel && c.CallID == "" {
		answer.CallID, err = w.onlyCall(r, c.ID)
	}
	if err != nil {
		return err
	}
	next, _, err := r.advance(w.life, func(s *state, now time.Time) decision {
		switch {
		case s.first.Agent != c.Agent:
			return refuse{bus.ErrUnknownRun} // Permission to control one agent's runs reaches no other's.
		case c.Verb == bus.Cancel:
			return s.decideCancel(cancel)
		default:
			return s.decideAnswer(answer, now)
		}
	})
	if refused, ok := next.(refuse); ok {
		return refused.err
	}
	return err
}

// onlyCall returns the call that was the only one waiting when a request was first heard, or "".
func (w *Worker) onlyCall(r *run, request string) (string, error) {
	only := ""
	_, _, err := r.advance(w.life, func(s *state, now time.Time) decision {
		if open := s.answerable(now); len(open) == 1 {
			only = open[0]
		}
		return rest{}
	})
	if err != nil {
		return "", err
	}
	return w.store.SetOnce(w.life, request, only)
}

// startCancelled starts a queued run out of turn, marked so that it takes no
// step. Its session passes over it when it gets there.
func (w *Worker) startCancelled(r *run, agent string, request events.CancelRequested) error {
	q, err := w.bus.Inbox.Find(w.life, agent, r.id)
	if err == nil {
		err = w.startAs(q, func(started *events.RunStarted) error {
			started.Cancelled = &request
			return nil
		})
	}
	if errors.Is(err, bus.ErrNotFound) || errors.Is(err, bus.ErrConflict) {
		return nil // It may have started meanwhile.
	}
	return err
}

// onCancel stops a run's calls in this process, and has any that is about to begin read the log first.
func (w *Worker) onCancel(run string) {
	if r, cached := w.runs.Get(run); cached {
		r.distrust()
	}
	w.calls.cancel(run)
}

// callsInFlight lets a cancel reach the model and tool calls of this process.
type callsInFlight struct {
	mu    sync.Mutex
	stops map[string][]*context.CancelCauseFunc
}

// begin returns a context that ends if the run is cancelled. Call it before
// reading the run's state, so that no cancel can fall between the two.
func (c *callsInFlight) begin(parent context.Context, run string) (ctx context.Context, done func()) {
	ctx, stop := context.WithCancelCause(parent)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stops == nil {
		c.stops = map[string][]*context.CancelCauseFunc{}
	}
	c.stops[run] = append(c.stops[run], &stop)
	return ctx, func() {
		stop(nil)
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.stops[run] = slices.DeleteFunc(c.stops[run], func(f *context.CancelCauseFunc) bool { return f == &stop }); len(c.stops[run]) == 0 {
			delete(c.stops, run)
		}
	}
}

func (c *callsInFlight) cancel(run string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, stop := range c.stops[run] {
		(*stop)(errCancelled)
	}
}
