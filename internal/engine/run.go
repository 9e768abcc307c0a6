package engine

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/bus"
)

// run is one process's copy of a run's state. It is only a cache: every append
// is guarded, so a copy that is old or lost costs a read and changes nothing.
type run struct {
	id  string
	bus *bus.Bus

	mu    sync.Mutex
	state state
	last  bus.Record
	// due is a sequence that the log is known to have reached.
	due uint64
	// unsure says that the log may have gone further than that.
	unsure bool

	past atomic.Pointer[events.View]
}

// saw takes note of an event that is in the log.
func (r *run) saw(rec bus.Record) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if rec.Event.Sequence.Number == r.last.Event.Sequence.Number+1 {
		r.apply(rec)
	}
	r.due = max(r.due, rec.Seq)
}

// distrust makes the next decision read the log first. Appends need no such
// care, but a decision to act without one does.
func (r *run) distrust() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.unsure = true
}

func (r *run) reset() {
	r.state, r.last = state{}, bus.Record{}
	r.past.Store(nil)
}

func (r *run) apply(rec bus.Record) {
	r.state.apply(rec.Event)
	r.last = rec
}

// advance appends events for as long as decide asks for them. It returns the
// first other decision, and the state that it was made in. That copy shares its
// calls with the live state, so callers leave those alone.
func (r *run) advance(ctx context.Context, decide func(s *state, now time.Time) decision) (decision, state, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		if err := r.catchUp(ctx); err != nil {
			return nil, state{}, err
		}
		now := time.Now().UTC()
		d := r.state.decideDamage()
		if d == nil {
			d = decide(&r.state, now)
		}
		w, isWrite := d.(write)
		if !isWrite {
			return d, r.state, nil
		}
		switch rec, err := r.bus.Append(ctx, r.state.next(w.data, now), r.last.Seq); {
		case err == nil:
			r.apply(rec)
		case errors.Is(err, bus.ErrConflict):
			r.due = r.last.Seq + 1
		default:
			r.unsure = true
			return nil, state{}, err
		}
	}
}

// read returns the state as of the last event that this process knows of.
func (r *run) read(ctx context.Context) (state, error) {
	_, s, err := r.advance(ctx, func(*state, time.Time) decision { return rest{} })
	return s, err
}

func (r *run) catchUp(ctx context.Context) error {
	current := func() bool { return r.last.Seq >= max(r.due, 1) }
	if current() && (!r.unsure || r.state.ended != nil) {
		return nil
	}
	// Never decide from a read that ends before an event that is known to be there.
	// A replica may deliver one before the leader has stored it.
	for pause := time.Millisecond; pause < time.Second; pause *= 2 {
		for rec, err := range r.bus.Log(ctx, r.id, r.last) {
			if errors.Is(err, bus.ErrBegunAgain) && r.last.Seq > 0 {
				r.reset() // The run was erased, and its prompt sent again.
				return r.catchUp(ctx)
			}
			if err != nil {
				return err
			}
			r.apply(rec)
		}
		if r.unsure = false; current() {
			return nil
		}
		if r.due == 0 {
			return bus.ErrUnknownRun
		}
		if err := bus.Pause(ctx, pause); err != nil {
			return err
		}
	}
	// Or the log is no longer the one that was cached.
	_, err := r.bus.LastEvent(ctx, r.id)
	r.reset()
	if errors.Is(err, bus.ErrNotFound) {
		r.due = 0
		return bus.ErrUnknownRun
	}
	return errors.Join(bus.ErrBehind, err)
}

// start appends the run's first event, or returns [bus.ErrConflict] if it has one.
func (r *run) start(ctx context.Context, first events.Event) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	first.Sequence, first.Time = events.Sequence{Number: 1}, time.Now().UTC()
	rec, err := r.bus.Append(ctx, first, 0)
	if err == nil {
		r.reset()
		r.apply(rec)
	}
	return err
}
