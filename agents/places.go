package agents

import (
	"errors"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// place is a ticket that a worker holds for a run.
type place struct {
	run    string
	ticket uint64
}

// idle reports whether the run only waits: for a person, a time, an event, a
// sub-agent or a provider's recovery. A turn under a rate limit is not that,
// since it would pass while the run queued for a place again.
func (s *state) idle() bool {
	if s.waiting {
		return s.timer.SlotFor == ""
	}
	open := func(c call) bool { return c.result == nil }
	working := func(c call) bool { return open(c) && !c.awaitsApproval() && (c.release == nil || !c.release.Waits()) }
	return slices.ContainsFunc(s.step.calls, open) && !slices.ContainsFunc(s.step.calls, working)
}

// decidePlace says what the holder of one of the run's tickets does next.
func (s *state) decidePlace(ticket uint64) decision {
	switch {
	case s.ended != nil:
		return rest{}
	case s.placed && s.ticket == ticket:
		return hold{}
	case s.placed, s.cancel != nil, s.idle(), s.step.calling:
		return rest{}
	default:
		return write{events.RunResumed{Ticket: ticket}}
	}
}

func (w *Worker) needsPlace(q bus.Queued) bool {
	agent, _ := w.config.Catalog.agent(q.Ref.Agent)
	return agent.MaxRunning > 0 && q.Refused == ""
}

// onTicket gives a run its place, and keeps the ticket until the run ends or waits.
func (w *Worker) onTicket(d bus.Delivery) error {
	ref := bus.ReadTicket(d.Msg)
	moved := make(chan struct{}, 1)
	sub, err := w.bus.Runs.OnEvent(ref.Run, func() {
		select {
		case moved <- struct{}{}:
		default:
		}
	})
	if err != nil {
		return err
	}
	defer func() { _ = sub.Unsubscribe() }()

	for r, woken := w.run(ref.Run), false; ; {
		r.distrust()
		next, _, err := w.advanceWithRetry(w.taking, r, func(s *state, _ time.Time) decision { return s.decidePlace(d.Seq) })
		switch unstarted := errors.Is(err, bus.ErrUnknownRun); {
		case unstarted && woken:
			return nil // Its prompt is gone.
		case unstarted:
			if woken, err = true, w.wake(ref, place{ref.Run, d.Seq}); err != nil {
				return err
			}
			continue
		case err != nil || next != (hold{}):
			return w.failIfPermanent(ref.Run, err)
		}
		select {
		case <-moved:
		case <-time.After(time.Second): // A subscription can lose an event.
		case <-w.taking.Done():
			return bus.ErrElsewhere
		}
	}
}
