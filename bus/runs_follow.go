package bus

import (
	"context"
	"errors"
	"iter"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/iterate"
)

// Followers create no consumer. They subscribe to the subjects on which the server
// republishes what it has stored, and fill any gap by reading the stream.

const (
	// A follower that receives nothing for recheck reads the store. Each further read doubles
	// that time, so that a thousand followers of waiting runs cost little.
	recheck        = time.Second
	longestRecheck = 8 * time.Second
	// retryPause is how long a follower waits after a transient error.
	retryPause = 500 * time.Millisecond
)

// Replay yields what is stored of a run so far: its log, with the chunks that have not
// expired. It yields nothing for a run that is still queued, and may return [ErrUnknownRun].
func (r *Runs) Replay(ctx context.Context, run string) iter.Seq2[events.Event, error] {
	return iterate.Over(func(emit func(events.Event) error) error {
		reader := &runReader{runs: r, run: run, emit: emit}
		err := reader.catchUp(ctx)
		if err != nil || reader.started() {
			return err
		}
		_, err = r.Locate(ctx, run)
		return err
	})
}

// Follow yields a run's events from its start, and ends after run.ended. It misses and
// repeats no logged event, through restarts of the server too. It waits for a run that is
// queued, and returns [ErrUnknownRun] after about a second for one that is not.
func (r *Runs) Follow(ctx context.Context, run string) iter.Seq2[events.Event, error] {
	return iterate.Over(func(emit func(events.Event) error) error {
		reader := &runReader{runs: r, run: run, emit: emit}
		return r.tail(ctx, liveFilter(safeToken(run), ">"), reader.live, r.whileKnown(run, func(ctx context.Context) (bool, error) {
			err := reader.catchUp(ctx)
			return reader.started(), err
		}))
	})
}

// AwaitEnd waits for a run's run.ended, or returns [ErrUnknownRun]. It is cheaper than
// [Runs.Follow], since the server sends it no other event.
func (r *Runs) AwaitEnd(ctx context.Context, ref events.Ref) (ended events.RunEnded, err error) {
	take := takeEnd(&ended)
	err = r.tail(ctx, liveSubject(ref, events.TypeRunEnded), take, r.whileKnown(ref.Run, func(ctx context.Context) (bool, error) {
		last, err := r.LastEvent(ctx, ref.Run)
		if errors.Is(err, ErrNotFound) {
			return false, nil
		}
		if err != nil {
			return false, err
		}
		return true, take(ctx, last)
	}))
	if errors.Is(err, iterate.ErrStopped) {
		return ended, nil
	}
	return ended, err
}

// takeEnd returns a handler of events that stops at run.ended, and stores its data.
func takeEnd(ended *events.RunEnded) func(context.Context, Record) error {
	return func(_ context.Context, rec Record) error {
		if data, ok := rec.Event.Data.(events.RunEnded); ok {
			*ended = data
			return iterate.ErrStopped
		}
		return nil
	}
}

// [Runs.Ask] only listens at first, for listenPerAsk times the asks under way and at most longestListen.
// A repeated prompt's run may have ended long ago, and its answer then takes that long. So the
// time is short, except under load, when runs take longer and a read for each would slow them all.
const (
	listenPerAsk  = 20 * time.Millisecond
	longestListen = 250 * time.Millisecond
)

// Ask calls submit, which stores the prompt of a run, and is then [Runs.AwaitEnd]. It subscribes
// first, so the end of a short run takes no read.
func (r *Runs) Ask(ctx context.Context, ref events.Ref, submit func() error) (ended events.RunEnded, err error) {
	queue, err := r.feeds.join(r.streams.nc, liveSubject(ref, events.TypeRunEnded))
	if err != nil {
		return ended, err
	}
	defer queue.leave()
	r.asks.Add(1)
	defer r.asks.Add(-1)
	if err := submit(); err != nil {
		return ended, err
	}
	select {
	case <-queue.ready:
	case <-time.After(min(time.Duration(r.asks.Load())*listenPerAsk, longestListen)):
	case <-ctx.Done():
	}
	if msg, _ := queue.take(); msg != nil {
		err := r.passOn(ctx, msg, takeEnd(&ended), func(context.Context) error { return nil })
		if errors.Is(err, iterate.ErrStopped) {
			return ended, nil
		}
	}
	return r.AwaitEnd(ctx, ref)
}

// Watch yields the events of all runs from this call on, until ctx ends. It misses no logged
// event. Chunks are passed on as they come, and a lost one is not recovered.
func (r *Runs) Watch(ctx context.Context) iter.Seq2[events.Event, error] {
	last, err := r.streams.end(ctx, RunStream, ">") // Read now, since the caller may begin its loop later.
	return iterate.Over(func(emit func(events.Event) error) error {
		if err != nil {
			return err
		}
		w := &watcher{runs: r, emit: emit, at: last, calls: map[string]int{}, ahead: map[string]uint64{}}
		return r.tail(ctx, publicPrefix+">", w.live, w.catchUp)
	})
}

// OnCancel calls f with the id of each run whose cancel.requested is stored from now on.
// A call can be lost. The caller ends the subscription.
func (r *Runs) OnCancel(f func(run string)) (*nats.Subscription, error) {
	return r.streams.nc.Subscribe(liveFilter("*", string(events.TypeCancelRequested)), func(msg *nats.Msg) {
		f(runOf(msg.Header.Get(nats.JSSubject)))
	})
}

// OnEvent calls f whenever an event is logged in a run. A call can be lost. The caller ends
// the subscription.
func (r *Runs) OnEvent(run string, f func()) (*nats.Subscription, error) {
	return r.streams.nc.Subscribe(liveFilter(safeToken(run), ">"), func(msg *nats.Msg) {
		if msg.Header.Get(nats.JSStream) == RunStream {
			f()
		}
	})
}

// whileKnown wraps a read of a run's log, so that it fails if the run is not even queued.
// Finding that out searches the inbox, so it is left until the second read.
func (r *Runs) whileKnown(run string, read func(context.Context) (started bool, err error)) func(context.Context) error {
	reads, known := 0, false
	return func(ctx context.Context) error {
		started, err := read(ctx)
		reads++
		if err == nil && reads > 1 && !known && !started {
			_, err = r.Locate(ctx, run)
			known = err == nil
		}
		return err
	}
}

// tail gives live the republished events that match filter. A subscription can lose events,
// so it calls catchUp at the start, after any loss or transient error, and after a silence.
func (r *Runs) tail(ctx context.Context, filter string, live func(context.Context, Record) error, catchUp func(context.Context) error) error {
	queue, err := r.feeds.join(r.streams.nc, filter)
	if err != nil {
		return err
	}
	defer queue.leave()

	for {
		err := catchUp(ctx)
		if err == nil {
			err = r.tailLive(ctx, queue, live, catchUp)
		}
		if !transient(err) {
			return err
		}
		if err := Pause(ctx, retryPause); err != nil {
			return ctx.Err()
		}
	}
}

// tailLive is the part of [Runs.tail] between a catch-up and the next error.
func (r *Runs) tailLive(ctx context.Context, queue *feedQueue, live func(context.Context, Record) error, catchUp func(context.Context) error) (err error) {
	silence, trusted := time.Duration(0), recheck
	quiet := time.NewTimer(recheck)
	defer quiet.Stop()
	for err == nil {
		quiet.Reset(recheck)
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-quiet.C:
			silence += recheck
			lost := queue.interrupted()
			if lost {
				trusted = recheck
			}
			if silence >= trusted {
				silence, trusted = 0, min(2*trusted, longestRecheck)
				err = catchUp(ctx)
			}
		case <-queue.ready:
			silence, trusted = 0, recheck
			msg, overflowed := queue.take()
			switch {
			case overflowed:
				err = catchUp(ctx)
			case msg != nil:
				err = r.passOn(ctx, msg, live, catchUp)
			}
		}
	}
	return err
}

// passOn gives one republished event to live.
func (r *Runs) passOn(ctx context.Context, msg *nats.Msg, live func(context.Context, Record) error, catchUp func(context.Context) error) error {
	var rec Record
	rec.Seq, _ = strconv.ParseUint(msg.Header.Get(jetstream.SequenceHeader), 10, 64)
	err := rec.Event.UnmarshalJSON(msg.Data)
	if err != nil || rec.Seq == 0 {
		return nil // It is not from a stream, or is read from it later.
	}
	void, err := r.IsVoid(ctx, Msg{Subject: msg.Header.Get(nats.JSSubject), Seq: rec.Seq, Header: msg.Header})
	if void || err != nil {
		return err
	}
	if rec.Event.Type() == events.TypeRunEnded { // It is the answer, so it must be on disk.
		if err := r.AwaitFlush(ctx, Msg{Seq: rec.Seq, Header: msg.Header}); err != nil {
			return err
		}
	}
	if rec.Event.DataRef != "" {
		return catchUp(ctx) // That loads the data only if the event is still to be passed on.
	}
	return live(ctx, rec)
}

// runReader merges a run's log and its chunks, with a cursor in each.
type runReader struct {
	runs  *Runs
	run   string
	emit  func(events.Event) error
	last  Record // The last logged event that was emitted.
	chunk Record // The last chunk that was emitted after it.
}

func (r *runReader) started() bool { return r.last.Seq > 0 }

func (r *runReader) live(ctx context.Context, rec Record) error {
	got := rec.Event.Sequence
	at := events.Sequence{Number: r.last.Event.Sequence.Number, Chunk: r.chunk.Event.Sequence.Chunk}
	switch {
	case got.Number < at.Number, got.Number == at.Number && got.Chunk <= at.Chunk:
		return nil // Seen already, or a chunk of a call that is over.
	case got == events.Sequence{Number: at.Number + 1}, got == events.Sequence{Number: at.Number, Chunk: at.Chunk + 1}:
		return r.advance(rec)
	default:
		return r.catchUp(ctx)
	}
}

func (r *runReader) catchUp(ctx context.Context) error {
	for rec, err := range r.runs.Log(ctx, r.run, r.last) {
		if err != nil {
			return err
		}
		// A retry or a timer after a model call means that the call failed, and its chunks are void.
		if kind := rec.Event.Type(); kind != events.TypeLLMRetry && kind != events.TypeTimerSet {
			if err := r.catchUpChunks(ctx); err != nil {
				return err
			}
		}
		if err := r.advance(rec); err != nil {
			return err
		}
	}
	return r.catchUpChunks(ctx)
}

func (r *runReader) catchUpChunks(ctx context.Context) error {
	if !r.started() || !r.last.Event.BeginsCall() {
		return nil
	}
	subject := chunkSubject(r.last.Event.Ref, r.last.Event.Sequence.Number)
	for rec, err := range r.runs.records(ctx, ChunkStream, r.runs.streams.Walk(ctx, ChunkStream, subject, r.chunk.Seq)) {
		if err != nil {
			return err
		}
		if rec.Event.Sequence.Chunk != r.chunk.Event.Sequence.Chunk+1 {
			return nil // The first ones have expired, and the rest would mislead.
		}
		if err := r.advance(rec); err != nil {
			return err
		}
	}
	return nil
}

// advance emits an event and moves the cursor past it. It returns [iterate.ErrStopped] after run.ended.
func (r *runReader) advance(rec Record) error {
	if rec.Event.Sequence.Chunk > 0 {
		r.chunk = rec
	} else {
		r.last, r.chunk = rec, Record{}
		r.last.Event.Data = events.Raw{Kind: rec.Event.Type()} // A run may wait for days after a large event.
	}
	if err := r.emit(rec.Event); err != nil {
		return err
	}
	if rec.Event.Type() == events.TypeRunEnded {
		return iterate.ErrStopped
	}
	return nil
}

// watcher is a cursor in the whole of [RunStream].
type watcher struct {
	runs  *Runs
	emit  func(events.Event) error
	at    Msg            // The last that was emitted.
	calls map[string]int // For each run in a model call, the event that its chunks follow.
	// ahead has the last sequence that was emitted of each run, while that is past at. The archive
	// is read run by run, so a read of it that fails begins again at the same place.
	ahead map[string]uint64
}

func (w *watcher) live(ctx context.Context, rec Record) error {
	switch e := rec.Event; {
	case e.Sequence.Chunk > 0:
		if w.calls[e.Run] != e.Sequence.Number {
			return nil
		}
		return w.emit(e)
	case rec.Seq <= w.at.Seq:
		return nil
	case rec.Seq == w.at.Seq+1:
		w.at = Msg{Seq: rec.Seq, Time: e.Time}
		return w.advance(rec)
	default:
		return w.catchUp(ctx)
	}
}

func (w *watcher) catchUp(ctx context.Context) error {
	newest := w.at
	for msg, err := range w.runs.History(ctx, w.at) {
		if err != nil {
			return err
		}
		void, err := w.runs.IsVoid(ctx, msg)
		if err != nil {
			return err
		}
		if void {
			continue
		}
		rec, err := w.runs.Decode(ctx, msg)
		if errors.Is(err, ErrUnreadable) {
			w.runs.damage.Report(ctx, RunStream, msg, err)
			continue
		}
		if err != nil {
			return err
		}
		if msg.Seq > newest.Seq {
			newest = Msg{Seq: msg.Seq, Time: msg.Time}
		}
		repeated := msg.Seq <= w.ahead[rec.Event.Run]
		if msg.Sealed {
			w.ahead[rec.Event.Run] = max(w.ahead[rec.Event.Run], msg.Seq)
		} else {
			w.at = newest
		}
		if repeated {
			continue
		}
		if err := w.advance(rec); err != nil {
			return err
		}
	}
	w.at = newest
	clear(w.ahead)
	return nil
}

func (w *watcher) advance(rec Record) error {
	if e := rec.Event; e.BeginsCall() {
		w.calls[e.Run] = e.Sequence.Number
	} else {
		delete(w.calls, e.Run)
	}
	return w.emit(rec.Event)
}
