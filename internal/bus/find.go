package bus

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"
)

// indexLife bounds how far an [inboxIndex] grows, since it is not told of the prompts that leave.
const indexLife = time.Minute

// inboxIndex says where each run's prompt is, for a stretch of the inbox that grows at
// both ends. No subject names the run, so without it each search would read the inbox again.
type inboxIndex struct {
	mu     sync.Mutex
	places map[string]uint64
	// The stretch is (low, high], and step is how much further back to read next.
	low, high, step uint64
	expires         time.Time
	// reconnects tells if the server may have restarted, and be using sequences again.
	reconnects uint64
}

// PromptAt returns the prompt at a place in the inbox, or [ErrNotFound].
func (b *Bus) PromptAt(ctx context.Context, seq uint64) (Queued, error) {
	msg, err := b.get(ctx, promptStream, getRequest{Seq: seq})
	if err != nil {
		return Queued{}, err
	}
	return ReadPrompt(msg), nil
}

// FindQueued returns the prompt of a run, or [ErrNotFound]. The agent may be empty.
func (b *Bus) FindQueued(ctx context.Context, agent, run string) (Queued, error) {
	for {
		seq, searched, err := b.queued.search(ctx, b, run)
		switch {
		case err != nil:
			return Queued{}, err
		case seq == 0 && searched:
			return Queued{}, ErrNotFound
		case seq == 0:
			continue
		}
		switch q, err := b.PromptAt(ctx, seq); {
		case errors.Is(err, ErrNotFound), err == nil && q.Ref.Run != run:
			b.queued.forget(run, seq) // It may have been routed to a later place.
		case err == nil && agent != "" && q.Ref.Agent != agent:
			return Queued{}, ErrNotFound
		default:
			return q, err
		}
	}
}

// search returns a run's place, or 0 and whether all of the inbox has been searched. It reads
// only one step further back, so that a long search holds up no other.
func (x *inboxIndex) search(ctx context.Context, b *Bus, run string) (seq uint64, searched bool, err error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if reconnects := b.nc.Stats().Reconnects; time.Now().After(x.expires) || reconnects != x.reconnects {
		// It begins at the end, since most who look have only just sent the prompt.
		last, err := b.end(ctx, promptStream, ">")
		if err != nil {
			return 0, false, err
		}
		x.places, x.low, x.high, x.step = map[string]uint64{}, last.Seq, last.Seq, 64
		x.expires, x.reconnects = time.Now().Add(indexLife), reconnects
	}
	if x.places[run] == 0 && x.low > 0 {
		err = x.readBack(ctx, b)
	}
	// This comes second, to meet a prompt that was routed meanwhile.
	if x.places[run] == 0 && err == nil {
		err = x.read(ctx, b, x.high, math.MaxUint64)
	}
	return x.places[run], x.low == 0, err
}

func (x *inboxIndex) readBack(ctx context.Context, b *Bus) error {
	known, from := len(x.places), x.low-min(x.low, x.step)
	if err := x.read(ctx, b, from, x.low); err != nil {
		return err
	}
	if x.low, x.expires = from, time.Now().Add(indexLife); len(x.places)-known < 16 {
		x.step *= 2
	}
	return nil
}

// read takes in the prompts in (after, upTo]. Of a run's repeats it keeps the newest, which leaves last.
func (x *inboxIndex) read(ctx context.Context, b *Bus, after, upTo uint64) error {
	for q, err := range b.InboxFrom(ctx, "", after+1) {
		if err != nil || q.Seq > upTo {
			return err
		}
		x.places[q.Ref.Run], x.high = max(x.places[q.Ref.Run], q.Seq), max(x.high, q.Seq)
	}
	return nil
}

func (x *inboxIndex) forget(run string, seq uint64) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.places[run] == seq {
		delete(x.places, run)
	}
}
