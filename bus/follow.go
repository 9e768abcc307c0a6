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
)

// A follower trusts silence for recheck before it looks in the store. Each look that
// follows another doubles that, so a thousand readers of waiting runs cost little.
const (
	recheck        = time.Second
	longestRecheck = 8 * time.Second
)

// retryPause is how long a follower waits after a transient error.
const retryPause = 500 * time.Millisecond

// errStopped ends a read whose caller has left the loop.
var errStopped = errors.New("the reader stopped")

// Replay yields what is stored of a run so far: its log, with the chunks that
// are still kept in their places.
func (r Runs) Replay(ctx context.Context, run string) iter.Seq2[events.Event, error] {
	return sequence(func(emit func(events.Event) error) error {
		reader := &runReader{bus: r.bus, run: run, emit: emit}
		if err := reader.catchUp(ctx); err != nil || reader.started() {
			return err
		}
		_, err := r.Locate(ctx, run)
		return err
	})
}

// Follow yields a run's events from its start, and ends after run.ended. It
// misses and repeats none, through restarts of the server too.
func (r Runs) Follow(ctx context.Context, run string) iter.Seq2[events.Event, error] {
	return sequence(func(emit func(events.Event) error) error {
		reader := &runReader{bus: r.bus, run: run, emit: emit}
		return r.tail(ctx, liveFilter(safeToken(run), ">"), reader.live, r.whileKnown(run, func(ctx context.Context) (bool, error) {
			err := reader.catchUp(ctx)
			return reader.started(), err
		}))
	})
}

// AwaitEnd returns a run's run.ended. Unlike a follower, it is sent nothing else.
func (r Runs) AwaitEnd(ctx context.Context, ref events.Ref) (ended events.RunEnded, err error) {
	take := func(_ context.Context, rec Record) error {
		if data, ok := rec.Event.Data.(events.RunEnded); ok {
			ended = data
			return errStopped
		}
		return nil
	}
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
	if errors.Is(err, errStopped) {
		return ended, nil
	}
	return ended, err
}

// whileKnown fails a look at a run's log if the run is not even queued. Finding that
// out reads the inbox, so it waits until the run is slow to start.
func (r Runs) whileKnown(run string, look func(context.Context) (started bool, err error)) func(context.Context) error {
	looks, known := 0, false
	return func(ctx context.Context) error {
		started, err := look(ctx)
		if looks++; err == nil && looks > 1 && !known && !started {
			_, err = r.Locate(ctx, run)
			known = err == nil
		}
		return err
	}
}

// sequence makes an iterator of a function that emits events.
func sequence(read func(emit func(events.Event) error) error) iter.Seq2[events.Event, error] {
	return func(yield func(events.Event, error) bool) {
		err := read(func(e events.Event) error {
			if !yield(e, nil) {
				return errStopped
			}
			return nil
		})
		if err != nil && !errors.Is(err, errStopped) {
			yield(events.Event{}, err)
		}
	}
}

// tail passes on the republished events that match filter. A subscription can lose
// them, so it calls catchUp first, after any loss or transient error, and whenever
// things go quiet.
func (r Runs) tail(ctx context.Context, filter string, live func(context.Context, Record) error, catchUp func(context.Context) error) error {
	queue, err := r.bus.feeds.join(r.bus.nc, filter)
	if err != nil {
		return err
	}
	defer queue.leave()

	for {
		err := catchUp(ctx)
		if err == nil {
			err = r.tailLive(ctx, queue, live, catchUp)
		}
		if !passing(err) {
			return err
		}
		if Pause(ctx, retryPause) != nil {
			return ctx.Err()
		}
	}
}

// tailLive is [Runs.tail] from a reader that has caught up until its first error.
func (r Runs) tailLive(ctx context.Context, queue *feedQueue, live func(context.Context, Record) error, catchUp func(context.Context) error) (err error) {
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
			if queue.interrupted() {
				trusted = recheck
			}
			if silence >= trusted {
				silence, trusted, err = 0, min(2*trusted, longestRecheck), catchUp(ctx)
			}
		case <-queue.ready:
			silence, trusted = 0, recheck
			switch msg, overflowed := queue.take(); {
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
func (r Runs) passOn(ctx context.Context, msg *nats.Msg, live func(context.Context, Record) error, catchUp func(context.Context) error) error {
	var rec Record
	rec.Seq, _ = strconv.ParseUint(msg.Header.Get(jetstream.SequenceHeader), 10, 64)
	if err := rec.Event.UnmarshalJSON(msg.Data); err != nil || rec.Seq == 0 {
		return nil // It is not from a stream, or is read from it later.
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

// runReader joins a run's log and its chunks, from a cursor in each.
type runReader struct {
	bus   *Bus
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
	for rec, err := range r.bus.Runs.Log(ctx, r.run, r.last) {
		if err != nil {
			return err
		}
		if void := rec.Event.Type() == events.TypeLLMRetry || rec.Event.Type() == events.TypeTimerSet; !void {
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
	if !r.started() || !BeginsCall(r.last.Event) {
		return nil
	}
	subject := chunkSubject(r.last.Event.Ref, r.last.Event.Sequence.Number)
	for rec, err := range r.bus.Runs.records(ctx, chunkStream, r.bus.Walk(ctx, chunkStream, subject, r.chunk.Seq)) {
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

func (r *runReader) advance(rec Record) error {
	if rec.Event.Sequence.Chunk > 0 {
		r.chunk = rec
	} else {
		r.last, r.chunk = rec, Record{}
		r.last.Event.Data = events.Raw{Kind: rec.Event.Type()} // A run may wait for days after a large event.
	}
	if err := r.emit(rec.Event); err != nil || rec.Event.Type() != events.TypeRunEnded {
		return err
	}
	return errStopped
}

// BeginsCall reports whether a model call, and so chunks, may follow an event.
func BeginsCall(e events.Event) bool {
	return e.Type() == events.TypeStepStart || e.Type() == events.TypeLLMRetry || e.Type() == events.TypeContextCompacted
}

// Locate returns the agent and session of a run that is queued or in the log, or [ErrUnknownRun].
func (r Runs) Locate(ctx context.Context, run string) (events.Ref, error) {
	rec, err := r.LastEvent(ctx, run)
	if errors.Is(err, ErrNotFound) {
		var q Queued
		if q, err = r.bus.Inbox.Find(ctx, "", run); err == nil {
			return q.Ref, nil
		}
	}
	if errors.Is(err, ErrNotFound) {
		rec, err = r.LastEvent(ctx, run) // It may have left the inbox since the first look.
	}
	if errors.Is(err, ErrNotFound) {
		err = ErrUnknownRun
	}
	return rec.Event.Ref, err
}
