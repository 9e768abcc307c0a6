package bus

import (
	"context"
	"iter"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/events"
)

// Watch yields the events of all runs from now on. It misses no logged event.
// Chunks are passed on as they come, and are not recovered.
func (r Runs) Watch(ctx context.Context) iter.Seq2[events.Event, error] {
	last, err := r.bus.end(ctx, runStream, ">") // Now is this call, and not the loop's start.
	return sequence(func(emit func(events.Event) error) error {
		if err != nil {
			return err
		}
		w := &watcher{bus: r.bus, emit: emit, seq: last.Seq, calls: map[string]int{}}
		return r.tail(ctx, "keel.run.>", w.live, w.catchUp)
	})
}

// watcher is a cursor in the whole of KEEL_RUNS.
type watcher struct {
	bus   *Bus
	emit  func(events.Event) error
	seq   uint64
	calls map[string]int // For each run in a model call, the event that its chunks follow.
}

func (w *watcher) live(ctx context.Context, rec Record) error {
	switch e := rec.Event; {
	case e.Sequence.Chunk > 0:
		if w.calls[e.Run] != e.Sequence.Number {
			return nil
		}
		return w.emit(e)
	case rec.Seq <= w.seq:
		return nil
	case rec.Seq == w.seq+1:
		return w.advance(rec)
	default:
		return w.catchUp(ctx)
	}
}

func (w *watcher) catchUp(ctx context.Context) error {
	for rec, err := range w.bus.Runs.records(ctx, runStream, w.bus.Walk(ctx, runStream, ">", w.seq)) {
		if err != nil {
			return err
		}
		if err := w.advance(rec); err != nil {
			return err
		}
	}
	return nil
}

func (w *watcher) advance(rec Record) error {
	w.seq = rec.Seq
	if e := rec.Event; BeginsCall(e) {
		w.calls[e.Run] = e.Sequence.Number
	} else {
		delete(w.calls, e.Run)
	}
	return w.emit(rec.Event)
}

// OnCancel calls f with the id of each run whose cancel.requested is stored from now on.
func (r Runs) OnCancel(f func(run string)) (*nats.Subscription, error) {
	return r.bus.nc.Subscribe(liveFilter("*", string(events.TypeCancelRequested)), func(msg *nats.Msg) {
		f(runOf(msg.Header.Get(nats.JSSubject)))
	})
}

// OnEvent calls f whenever an event is logged in a run.
func (r Runs) OnEvent(run string, f func()) (*nats.Subscription, error) {
	return r.bus.nc.Subscribe(liveFilter(safeToken(run), ">"), func(msg *nats.Msg) {
		if msg.Header.Get(nats.JSStream) == runStream {
			f()
		}
	})
}
