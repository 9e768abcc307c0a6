package agents

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// run is one process's copy of a run's state. It is only a cache: every append
// is guarded, so a copy that is old or lost costs a read and changes nothing.
type run struct {
	id  string
	bus *bus.Bus
	// watch is nil unless the worker has an observer.
	watch *watch
	// changed, if set, is called under the lock when the state may have grown.
	changed func()

	mu    sync.Mutex
	state state
	last  bus.Record
	// due is a sequence that the log is known to have reached.
	due uint64
	// unsure says that the log may have gone further than that.
	unsure atomic.Bool
	// own is the latest events that this process appended, which it need not decode when they are delivered.
	own []bus.Record
	// drafted is the state once the transition in hand is stored. It is here to save allocating it each time.
	drafted state

	past  atomic.Pointer[events.View]
	ahead atomic.Pointer[headStart]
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
func (r *run) distrust() { r.unsure.Store(true) }

// wrote returns the event at a sequence, if this process has just appended it. It
// waits for an append that is under way, so that event has been flushed.
func (r *run) wrote(seq uint64) (bus.Record, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	i := slices.IndexFunc(r.own, func(rec bus.Record) bool { return rec.Seq == seq })
	if i < 0 {
		return bus.Record{}, false
	}
	return r.own[i], true
}

func (r *run) tellChanged() {
	if r.changed != nil {
		r.changed()
	}
}

func (r *run) reset() {
	r.state, r.last, r.own = state{}, bus.Record{}, nil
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
	defer r.tellChanged()
	for {
		if err := r.catchUp(ctx); err != nil {
			return nil, state{}, err
		}
		t, err := r.draft(ctx, decide)
		if err != nil || len(t.entries) == 0 {
			return t.next, r.state, err
		}
		stored, err := r.bus.Runs.AppendAll(ctx, t.entries, r.last.Seq)
		if r.watch != nil {
			r.watch.tell(t.progress[:len(stored)]...)
		}
		if err == nil {
			r.state, r.last, r.own = r.drafted, stored[len(stored)-1], stored
			if t.next != nil {
				return t.next, r.state, nil
			}
			continue
		}
		for _, rec := range stored {
			r.apply(rec)
		}
		if !errors.Is(err, bus.ErrConflict) {
			r.distrust()
			return nil, state{}, err
		}
		r.due = r.last.Seq + 1
	}
}

// longestTransition keeps a step with very many calls to batches of a fair size.
const longestTransition = 64

// transition is events that follow each other with no I/O between them.
type transition struct {
	entries []bus.Entry
	// progress has one for each entry, if the run is watched.
	progress []Progress
	// next is what to do once they are stored, if that is known.
	next decision
}

// draft decides ahead, on a copy of the state, so that a transition can be stored at once.
func (r *run) draft(ctx context.Context, decide func(s *state, now time.Time) decision) (t transition, err error) {
	s := &r.drafted
	*s = r.state
	for len(t.entries) < longestTransition {
		now := time.Now().UTC()
		d := s.decideDamage()
		if d == nil {
			d = decide(s, now)
		}
		w, isWrite := d.(write)
		if !isWrite {
			t.next = d
			break
		}
		entry, err := r.bus.Runs.Prepare(ctx, s.next(w.data, now))
		if err != nil {
			return transition{}, err
		}
		if len(t.entries) == 0 {
			s.step.calls = slices.Clone(s.step.calls) // All else is only ever appended to.
		}
		t.entries = append(t.entries, entry)
		if r.watch != nil {
			t.progress = append(t.progress, r.watch.progress(s, entry.Event))
		}
		s.apply(entry.Event)
	}
	return t, nil
}

// read returns the state as of the last event that this process knows of.
func (r *run) read(ctx context.Context) (state, error) {
	_, s, err := r.advance(ctx, func(*state, time.Time) decision { return rest{} })
	return s, err
}

func (r *run) catchUp(ctx context.Context) (err error) {
	current := func() bool { return r.last.Seq >= max(r.due, 1) }
	if unsure := r.unsure.Swap(false); current() && (!unsure || r.state.ended != nil) {
		return nil
	}
	defer func() {
		if err != nil {
			r.distrust()
		}
	}()
	// Never decide from a read that ends before an event that is known to be there.
	// A replica may deliver one before the leader has stored it.
	for pause := time.Millisecond; pause < time.Second; pause *= 2 {
		for rec, err := range r.bus.Runs.Log(ctx, r.id, r.last) {
			if errors.Is(err, bus.ErrLogRestarted) && r.last.Seq > 0 {
				r.reset() // The run was erased, and its prompt sent again.
				return r.catchUp(ctx)
			}
			if err != nil {
				return err
			}
			r.apply(rec)
		}
		if current() {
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
	_, err = r.bus.Runs.LastEvent(ctx, r.id)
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
	defer r.tellChanged()
	first.Sequence, first.Time = events.Sequence{Number: 1}, time.Now().UTC()
	rec, err := r.bus.Runs.Append(ctx, first, 0)
	if err == nil {
		r.reset()
		r.apply(rec)
		r.own = []bus.Record{rec}
		if r.watch != nil {
			r.watch.tell(r.watch.progress(&r.state, rec.Event))
		}
	}
	return err
}
