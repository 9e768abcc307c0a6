package agents

import (
	"context"
	"errors"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// advanceWithRetry advances a run, and retries transient errors until ctx ends. Leaving them to
// a redelivery would throw away an answer that was paid for, or a result that cannot be had again.
func (w *Worker) advanceWithRetry(ctx context.Context, r *run, decide func(*state, time.Time) decision) (decision, state, error) {
	for pause := 50 * time.Millisecond; ; pause = min(2*pause, 2*time.Second) {
		d, s, err := r.advance(w.life, decide)
		if err == nil || errors.Is(err, bus.ErrUnknownRun) || bus.Permanent(err) {
			return d, s, err
		}
		if bus.Pause(ctx, pause) != nil {
			return d, s, err
		}
		w.log.Warn("will try again", "run", r.id, "error", err)
	}
}

// orGiveUp ends the run of a delivered event if its handler meets a permanent error.
func (w *Worker) orGiveUp(handle bus.Handler) bus.Handler {
	return func(d bus.Delivery) error {
		cause := handle(d)
		if !bus.Permanent(cause) {
			return cause
		}
		r := w.run(bus.RefOfLogged(d.Msg).Run)
		if _, undecoded := w.bus.Runs.Decode(w.life, d.Msg); errors.Is(undecoded, bus.ErrUnreadable) {
			// Reading the log sees to an event that cannot be decoded, unless it is a harmless stray.
			r.distrust()
			if _, err := r.read(w.life); err != nil && !errors.Is(err, bus.ErrUnknownRun) {
				return err
			}
			return cause
		}
		if err := w.failIfPermanent(r.id, cause); err != nil || !errors.Is(cause, bus.ErrUnreadable) {
			return err
		}
		return cause // Damage is reported too.
	}
}

// failIfPermanent winds a run down if cause is permanent, and returns nil once that is stored.
// It returns any other cause as it is, to be retried.
func (w *Worker) failIfPermanent(run string, cause error) error {
	if !bus.Permanent(cause) {
		return cause
	}
	r := w.run(run)
	r.distrust()
	_, _, err := r.advance(w.life, func(s *state, _ time.Time) decision {
		if s.ended != nil || s.cancel != nil {
			return rest{}
		}
		return giveUpFor(reasonOf(cause))
	})
	if errors.Is(err, bus.ErrUnknownRun) {
		return nil
	}
	return asTransient(err)
}

// asTransient is for a failure to record a permanent error. A store that refuses even
// that takes nothing at all, and the work must wait until its operator has repaired it.
func asTransient(err error) error {
	if bus.Permanent(err) {
		return errors.New(err.Error())
	}
	return err
}

// reasonOf words a permanent error for a run's log.
func reasonOf(cause error) string {
	reason := text.Cut(cause.Error(), 1000)
	if errors.Is(cause, bus.ErrUnreadable) {
		return reason
	}
	return "something of it cannot be stored: " + reason
}

func runEndedIn(d decision) (events.RunEnded, bool) {
	next, _ := d.(write)
	ended, ok := next.data.(events.RunEnded)
	return ended, ok
}

// endBare ends a run that is being wound down without its output, which may be what
// could not be stored. For any other run it returns cause.
func (w *Worker) endBare(r *run, decide func(*state, time.Time) decision, cause error) (decision, state, error) {
	s, err := r.read(w.life)
	if err != nil {
		return nil, s, err
	}
	if s.cancel == nil {
		return nil, s, cause
	}
	last, s, err := w.advanceWithRetry(w.taking, r, func(s *state, now time.Time) decision {
		d := decide(s, now)
		if ended, ok := runEndedIn(d); ok {
			ended.Output = ""
			return write{ended}
		}
		return d
	})
	return last, s, asTransient(err)
}
