package bus

import (
	"cmp"
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"github.com/keel-agents/keel/internal/cache"
)

const (
	// indexLife is how long an [inboxIndex] is used, since it is not told of the prompts that leave.
	indexLife = time.Minute
	// indexBytes has room for about 170,000 prompts.
	indexBytes = 32 << 20
)

// inboxIndex says where each run's prompt is, for a stretch of the inbox that grows at
// both ends. No subject names the run, so without it each search would read the inbox again.
type inboxIndex struct {
	// limit is in bytes, or 0 for indexBytes.
	limit int

	mu     sync.Mutex
	places *cache.Cache[string, uint64]
	// partial says that places has dropped some, so a run that it lacks may still be in the stretch.
	partial bool
	// The stretch is (low, high], and step is how much further back to read next.
	low, high, step uint64
	expires         time.Time
	// reconnects tells if the server may have restarted, and be using sequences again.
	reconnects uint64
}

// At returns the prompt at a place in the inbox, or [ErrNotFound].
func (in Inbox) At(ctx context.Context, seq uint64) (Queued, error) {
	msg, err := in.bus.get(ctx, promptStream, getRequest{Seq: seq})
	if err != nil {
		return Queued{}, err
	}
	return ReadPrompt(msg), nil
}

// Find returns the prompt of a run, or [ErrNotFound]. The agent may be empty.
func (in Inbox) Find(ctx context.Context, agent, run string) (Queued, error) {
	for {
		seq, searched, err := in.bus.queued.search(ctx, in.bus, run)
		if err == nil && seq == 0 && in.bus.queued.isPartial() {
			seq, err = in.scanInbox(ctx, run)
			searched = true
		}
		switch {
		case err != nil:
			return Queued{}, err
		case seq == 0 && searched:
			return Queued{}, ErrNotFound
		case seq == 0:
			continue
		}
		switch q, err := in.At(ctx, seq); {
		case errors.Is(err, ErrNotFound), err == nil && q.Ref.Run != run:
			in.bus.queued.forget(run, seq) // It may have been routed to a later place.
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
		x.places, x.partial = cache.New[string, uint64](cmp.Or(x.limit, indexBytes)), false
		x.low, x.high, x.step = last.Seq, last.Seq, 64
		x.expires, x.reconnects = time.Now().Add(indexLife), reconnects
	}
	if x.place(run) == 0 && x.low > 0 {
		err = x.readBack(ctx, b)
	}
	// This comes second, to meet a prompt that was routed meanwhile.
	if x.place(run) == 0 && err == nil {
		_, err = x.read(ctx, b, x.high, math.MaxUint64)
	}
	return x.place(run), x.low == 0, err
}

func (x *inboxIndex) readBack(ctx context.Context, b *Bus) error {
	from := x.low - min(x.low, x.step)
	found, err := x.read(ctx, b, from, x.low)
	if err != nil {
		return err
	}
	x.low, x.expires = from, time.Now().Add(indexLife)
	if found < 16 {
		x.step *= 2
	}
	return nil
}

// read takes in the prompts in (after, upTo]. Of a run's repeats it keeps the newest, which leaves last.
func (x *inboxIndex) read(ctx context.Context, b *Bus, after, upTo uint64) (found int, _ error) {
	for q, err := range b.Inbox.ListFrom(ctx, "", after+1) {
		if err != nil || q.Seq > upTo {
			return found, err
		}
		dropped := x.places.Add(q.Ref.Run, max(x.place(q.Ref.Run), q.Seq))
		x.partial, x.high = x.partial || dropped, max(x.high, q.Seq)
		found++
	}
	return found, nil
}

// place returns 0 for a run that the index does not have.
func (x *inboxIndex) place(run string) uint64 {
	seq, _ := x.places.Get(run)
	return seq
}

func (x *inboxIndex) isPartial() bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.partial
}

func (x *inboxIndex) forget(run string, seq uint64) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.place(run) == seq {
		x.places.Remove(run)
	}
}

// scanInbox returns a run's place, or 0, in an inbox that is too long for the index.
func (in Inbox) scanInbox(ctx context.Context, run string) (uint64, error) {
	for q, err := range in.ListFrom(ctx, "", 1) {
		if err != nil || q.Ref.Run == run {
			return q.Seq, err
		}
	}
	return 0, nil
}
