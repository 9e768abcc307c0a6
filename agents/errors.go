package agents

import (
	"context"
	"errors"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// An error from the store is transient or permanent. A transient one is retried, here or by a
// redelivery. A permanent one would come again for ever, so it aborts the run with the reason.

// advanceWithRetry advances a run, and retries transient errors until ctx ends. Leaving them to
// a redelivery would throw away an answer that was paid for, or a result that cannot be had again.
func (w *Worker) advanceWithRetry(ctx context.Context, r *run, decide decideFunc) (d loop.Decision, s loop.State, err error) {
	err = w.retry(ctx, r.id, func() (err error) {
		d, s, err = r.advance(w.lifetime, decide)
		return err
	})
	return d, s, err
}

// retry repeats a run's write until it succeeds, fails for good, or ctx ends. It returns the last error.
func (w *Worker) retry(ctx context.Context, run string, write func() error) error {
	for pause := 50 * time.Millisecond; ; pause = min(2*pause, 2*time.Second) {
		err := write()
		if err == nil || errors.Is(err, bus.ErrUnknownRun) || bus.Permanent(err) {
			return err
		}
		if stopped := bus.Pause(ctx, pause); stopped != nil {
			return err
		}
		w.log.Warn("will try again", "run", run, "error", err)
	}
}

// abortOnPermanent wraps a handler of a run's events, and aborts the run if it meets a permanent error.
func (w *Worker) abortOnPermanent(handle bus.Handler) bus.Handler {
	return func(d bus.Delivery) error {
		cause := handle(d)
		if !bus.Permanent(cause) {
			return cause
		}
		r := w.run(bus.RefOfLogged(d.Msg).Run)
		_, undecoded := w.bus.Runs.Decode(w.lifetime, d.Msg)
		if errors.Is(undecoded, bus.ErrUnreadable) {
			// Reading the log aborts the run if the event is part of it, and not a stray message.
			r.invalidate()
			_, err := r.read(w.lifetime)
			if err != nil && !errors.Is(err, bus.ErrUnknownRun) {
				return err
			}
			return cause
		}
		err := w.abortIfPermanent(r.id, cause)
		if err != nil || !errors.Is(cause, bus.ErrUnreadable) {
			return err
		}
		return cause // Damage is reported too.
	}
}

// abortIfPermanent aborts a run if cause is permanent, and returns nil once that is stored.
// It returns any other cause as it is, to be retried.
func (w *Worker) abortIfPermanent(run string, cause error) error {
	if !bus.Permanent(cause) {
		return cause
	}
	r := w.run(run)
	r.invalidate()
	_, _, err := r.advance(w.lifetime, func(s *loop.State, _ time.Time) loop.Decision {
		if s.Ended != nil || s.Cancel != nil {
			return loop.Ack{}
		}
		return loop.Abort(reasonOf(cause))
	})
	if errors.Is(err, bus.ErrUnknownRun) {
		return nil
	}
	return asTransient(err)
}

// endWithoutOutput follows a permanent error in a run that is already being wound down, which no
// later hand-off would end. It leaves the model's text out of the last events, since that may be what
// could not be stored. For any other run it returns cause.
func (w *Worker) endWithoutOutput(r *run, decide decideFunc, cause error) (loop.Decision, loop.State, error) {
	s, err := r.read(w.lifetime)
	if err != nil {
		return nil, s, err
	}
	if s.Cancel == nil {
		return nil, s, cause
	}
	last, s, err := w.advanceWithRetry(w.accepting, r, func(s *loop.State, now time.Time) loop.Decision {
		return loop.WithoutOutput(decide(s, now))
	})
	return last, s, asTransient(err)
}

func runEndedIn(d loop.Decision) (events.RunEnded, bool) {
	next, _ := d.(loop.Append)
	ended, ok := next.Data.(events.RunEnded)
	return ended, ok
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
