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
	if c.Verb != "cancel" {
		return fmt.Errorf("%w: a run can be told to cancel, and not to %q", bus.ErrBadControl, c.Verb)
	}
	request := events.CancelRequested{By: c.By, Reason: c.Reason}
	r := w.run(c.Run)
	s, err := r.read(w.life)
	if errors.Is(err, bus.ErrUnknownRun) {
		if err = w.startCancelled(r, c.Agent, request); err == nil {
			s, err = r.read(w.life)
		}
	}
	if err != nil {
		return err
	}
	if s.first.Agent != c.Agent {
		return bus.ErrUnknownRun // Permission to control one agent's runs reaches no other's.
	}
	next, _, err := r.advance(w.life, func(s *state, _ time.Time) decision { return s.decideCancel(request) })
	if next == (finish{}) {
		return bus.ErrEnded
	}
	return err
}

// startCancelled starts a queued run out of turn, marked so that it takes no
// step. Its session passes over it when it gets there.
func (w *Worker) startCancelled(r *run, agent string, request events.CancelRequested) error {
	q, err := w.bus.FindQueued(w.life, agent, r.id)
	if err == nil {
		started := w.startOf(q, 0)
		started.Cancelled = &request
		err = r.start(w.life, q, started)
	}
	if errors.Is(err, bus.ErrNotFound) || errors.Is(err, bus.ErrConflict) {
		return nil // It may have started meanwhile.
	}
	return err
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
