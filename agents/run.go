package agents

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/cache"
)

// run is one process's copy of a run's state. It is only a cache: every append is a
// compare-and-set, so a copy that is stale or lost costs a read and changes nothing.
type run struct {
	id  string
	bus *bus.Bus
	// observer is nil unless the worker has one.
	observer *runObserver
	// changed, if set, is called under the lock when the state may have grown.
	changed func()

	mu    sync.Mutex
	state loop.State
	last  bus.Record
	// knownSeq is a stream sequence that the log is known to have reached.
	knownSeq uint64
	// appended is the latest events that this process wrote, which it need not decode when they are delivered.
	appended []bus.Record
	// startedAt is when this process began to append run.started. It is zero if another did.
	startedAt time.Time
	// drafted is the state once the transition in hand is stored. It is a field only to save an allocation.
	drafted loop.State

	// stale says that the log may have gone further than knownSeq.
	stale      atomic.Bool
	history    atomic.Pointer[events.View]
	earlyClaim atomic.Pointer[earlyClaim]
}

// decideFunc is one of the loop's Decide functions, with its input bound.
type decideFunc func(s *loop.State, now time.Time) loop.Decision

// advance appends events for as long as decide asks for them, and returns the first other
// decision with the state that it was made in. If another worker appends first, it reads that and
// decides again. The state shares its calls with the cached one: to read those, use [run.snapshot].
func (r *run) advance(ctx context.Context, decide decideFunc) (loop.Decision, loop.State, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	defer r.notifyChanged()
	for {
		if err := r.catchUp(ctx); err != nil {
			return nil, loop.State{}, err
		}
		t, err := r.draft(ctx, decide)
		if err != nil || len(t.entries) == 0 {
			return t.next, r.state, err
		}
		stored, err := r.bus.Runs.AppendAll(ctx, t.entries, r.last.Seq)
		if r.observer != nil {
			r.observer.report(t.progress[:len(stored)]...)
		}
		if err == nil {
			r.state, r.last, r.appended = r.drafted, stored[len(stored)-1], stored
			if t.next != nil {
				return t.next, r.state, nil
			}
			continue
		}
		for _, rec := range stored {
			r.apply(rec)
		}
		if !errors.Is(err, bus.ErrConflict) {
			r.invalidate()
			return nil, loop.State{}, err
		}
		r.knownSeq = r.last.Seq + 1 // Another worker has appended.
	}
}

// longestTransition keeps a step with very many calls to batches of a fair size.
const longestTransition = 64

// transition is events that follow each other with no I/O between them.
type transition struct {
	entries []bus.Entry
	// progress has one for each entry, if the worker has an observer.
	progress []loop.Progress
	// next is what to do once they are stored, if that is known.
	next loop.Decision
}

// draft makes a whole transition's decisions on a copy of the state, so that its events can be stored at once.
func (r *run) draft(ctx context.Context, decide decideFunc) (t transition, err error) {
	s := &r.drafted
	*s = r.state
	for len(t.entries) < longestTransition {
		now := time.Now().UTC()
		d := loop.DecideDamage(s)
		if d == nil {
			d = decide(s, now)
		}
		toAppend, isAppend := d.(loop.Append)
		if !isAppend {
			t.next = d
			break
		}
		entry, err := r.bus.Runs.Prepare(ctx, s.Next(toAppend.Data, now))
		if err != nil {
			return transition{}, err
		}
		if len(t.entries) == 0 {
			*s = s.Clone() // The cached state must not change unless the append succeeds.
		}
		t.entries = append(t.entries, entry)
		if r.observer != nil {
			t.progress = append(t.progress, r.observer.progress(s, entry.Event))
		}
		s.Apply(entry.Event)
	}
	return t, nil
}

// start appends the run's first event, or returns [bus.ErrConflict] if it has one.
func (r *run) start(ctx context.Context, first events.Event) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	defer r.notifyChanged()
	now := time.Now() // UTC drops the monotonic clock, which startedAt needs.
	first.Sequence, first.Time = events.Sequence{Number: 1}, now.UTC()
	rec, err := r.bus.Runs.Append(ctx, first, 0)
	if err == nil {
		r.reset()
		r.apply(rec)
		r.appended, r.startedAt = []bus.Record{rec}, now
		if r.observer != nil {
			r.observer.report(r.observer.progress(&r.state, rec.Event))
		}
	}
	return err
}

// promptedBefore returns a time by which the run's prompt had been stored, or zero if this process knows none.
func (r *run) promptedBefore() time.Time {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.startedAt
}

// read returns the state as of the last event that this process knows of, or [bus.ErrUnknownRun].
func (r *run) read(ctx context.Context) (loop.State, error) {
	_, s, err := r.advance(ctx, func(*loop.State, time.Time) loop.Decision { return loop.Ack{} })
	return s, err
}

// snapshot is read with a state of the caller's own, which later events leave as it is.
func (r *run) snapshot(ctx context.Context) (loop.State, error) {
	var own loop.State
	_, _, err := r.advance(ctx, func(s *loop.State, _ time.Time) loop.Decision {
		own = s.Clone()
		return loop.Ack{}
	})
	return own, err
}

// catchUp reads the events that the copy lacks, if it may lack any.
func (r *run) catchUp(ctx context.Context) (err error) {
	current := func() bool { return r.last.Seq >= max(r.knownSeq, 1) }
	stale := r.stale.Swap(false)
	if current() && (!stale || r.state.Ended != nil) {
		return nil
	}
	defer func() {
		if err != nil {
			r.invalidate()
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
		if r.knownSeq == 0 {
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
		r.knownSeq = 0
		return bus.ErrUnknownRun
	}
	return errors.Join(bus.ErrBehind, err)
}

// invalidate makes the next decision read the log first. An append needs no such care, since a
// stale one is refused, but a decision to act without one does.
func (r *run) invalidate() { r.stale.Store(true) }

// noteDelivered takes in an event that a consumer has delivered.
func (r *run) noteDelivered(rec bus.Record) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if rec.Event.Sequence.Number == r.last.Event.Sequence.Number+1 {
		r.apply(rec)
	}
	r.knownSeq = max(r.knownSeq, rec.Seq)
}

// appendedAt returns the event at a sequence, if this process has just appended it. It waits for
// an append that is under way, so the event has been flushed.
func (r *run) appendedAt(seq uint64) (bus.Record, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	i := slices.IndexFunc(r.appended, func(rec bus.Record) bool { return rec.Seq == seq })
	if i < 0 {
		return bus.Record{}, false
	}
	return r.appended[i], true
}

func (r *run) apply(rec bus.Record) {
	r.state.Apply(rec.Event)
	r.last = rec
}

func (r *run) reset() {
	r.state, r.last, r.appended, r.startedAt = loop.State{}, bus.Record{}, nil, time.Time{}
	r.history.Store(nil)
}

func (r *run) notifyChanged() {
	if r.changed != nil {
		r.changed()
	}
}

const (
	runCacheBytes = 128 << 20
	// emptyRunBytes is the least that a run counts as.
	emptyRunBytes = 32 << 10
)

// runCache holds a worker's copies of runs, by id.
type runCache struct{ *cache.Cache[string, *run] }

func newRunCache(limit int) runCache { return runCache{cache.New[string, *run](limit)} }

// run returns the worker's copy of a run, which may be empty.
func (w *Worker) run(id string) *run {
	if r, ok := w.runs.Get(id); ok {
		return r
	}
	r := &run{id: id, bus: w.bus, observer: w.observer}
	r.changed = w.runs.resizer(r)
	return w.runs.GetOrAdd(id, r, emptyRunBytes)
}

// resizer returns the function that keeps the cache told of a run's size. It needs the run's lock.
func (c runCache) resizer(r *run) func() {
	var measured uint64
	var history *events.View
	var stateBytes, historyBytes int
	return func() {
		current := r.history.Load()
		if current == history && r.last.Seq == measured {
			return
		}
		if current != history {
			history, historyBytes = current, cache.SizeOf(current)
		}
		measured, stateBytes = r.last.Seq, cache.SizeOf(&r.state)+cache.SizeOf(&r.appended)
		c.Resize(r.id, max(stateBytes+historyBytes, emptyRunBytes))
	}
}

// runObserver tells an [Observer] of a worker's appends.
type runObserver struct {
	observer Observer
	catalog  *Catalog
	pins     *pinStore
}

// progress describes an event, given the state that it follows.
func (o *runObserver) progress(s *loop.State, e events.Event) loop.Progress {
	var agent *loop.PinnedAgent
	if e.Type() == events.TypeStepEnd {
		agent, _ = o.pins.cache.Get(s.Spec)
	}
	p := loop.NewProgress(s, e, agent)
	if !p.Known {
		_, p.Known = o.catalog.agent(e.Agent)
	}
	return p
}

func (o *runObserver) report(stored ...loop.Progress) {
	for _, p := range stored {
		o.observer.Stored(p)
	}
}

// startSpan returns the context for a model or tool call, and the traceparent to pass on.
func (w *Worker) startSpan(ctx context.Context, first events.Event, work loop.Work) (context.Context, string) {
	if w.config.Observer == nil {
		return ctx, first.TraceParent
	}
	return w.config.Observer.Enter(ctx, first, work)
}
