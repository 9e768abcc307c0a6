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

// inboxIndex maps runs to the sequences of their prompts, for a range of the inbox that grows
// at both ends. No subject names the run, so without it each search would read the inbox again.
type inboxIndex struct {
	// limit is in bytes, or 0 for indexBytes.
	limit int

	mu   sync.Mutex
	seqs *cache.Cache[string, uint64]
	// partial says that seqs has evicted some, so a run that it lacks may still be in the range.
	partial bool
	// The range is (low, high], and step is how much further back to read next.
	low, high, step uint64
	expires         time.Time
	// reconnects tells if the server may have restarted, and be using sequences again.
	reconnects uint64
}

// Find returns the prompt of a run, or [ErrNotFound]. An empty agent matches all. It keeps an
// index for a minute, so that finding every run of a backlog reads the inbox once.
func (in *Inbox) Find(ctx context.Context, agent, run string) (Queued, error) {
	for {
		seq, searched, err := in.index.search(ctx, in, run)
		if err == nil && seq == 0 && in.index.isPartial() {
			seq, err = in.scan(ctx, run)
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
		q, err := in.At(ctx, seq)
		switch {
		case errors.Is(err, ErrNotFound), err == nil && q.Ref.Run != run:
			in.index.forget(run, seq) // It may have been routed to a later sequence.
		case err == nil && agent != "" && q.Ref.Agent != agent:
			return Queued{}, ErrNotFound
		default:
			return q, err
		}
	}
}

// scan returns the sequence of a run's prompt, or 0, in an inbox that is too long for the index.
func (in *Inbox) scan(ctx context.Context, run string) (uint64, error) {
	for q, err := range in.List(ctx, "", 1) {
		if err != nil || q.Ref.Run == run {
			return q.Seq, err
		}
	}
	return 0, nil
}

// search returns the sequence of a run's prompt, or 0 and whether all of the inbox has been
// searched. It reads only one step further back, so that a long search holds up no other.
func (x *inboxIndex) search(ctx context.Context, in *Inbox, run string) (seq uint64, searched bool, err error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if reconnects := in.streams.nc.Stats().Reconnects; time.Now().After(x.expires) || reconnects != x.reconnects {
		// It begins at the end, since most callers have only just sent the prompt.
		last, err := in.streams.end(ctx, PromptStream, ">")
		if err != nil {
			return 0, false, err
		}
		x.seqs, x.partial = cache.New[string, uint64](cmp.Or(x.limit, indexBytes)), false
		x.low, x.high, x.step = last.Seq, last.Seq, 64
		x.expires, x.reconnects = time.Now().Add(indexLife), reconnects
	}
	if x.seqOf(run) == 0 && x.low > 0 {
		err = x.readBack(ctx, in)
	}
	// This comes second, to meet a prompt that was routed meanwhile.
	if x.seqOf(run) == 0 && err == nil {
		_, err = x.read(ctx, in, x.high, math.MaxUint64)
	}
	return x.seqOf(run), x.low == 0, err
}

func (x *inboxIndex) readBack(ctx context.Context, in *Inbox) error {
	from := x.low - min(x.low, x.step)
	found, err := x.read(ctx, in, from, x.low)
	if err != nil {
		return err
	}
	x.low, x.expires = from, time.Now().Add(indexLife)
	if found < 16 {
		x.step *= 2
	}
	return nil
}

// read indexes the prompts in (after, upTo]. Of a run's duplicates it keeps the newest, which is removed last.
func (x *inboxIndex) read(ctx context.Context, in *Inbox, after, upTo uint64) (found int, _ error) {
	for q, err := range in.List(ctx, "", after+1) {
		if err != nil || q.Seq > upTo {
			return found, err
		}
		dropped := x.seqs.Add(q.Ref.Run, max(x.seqOf(q.Ref.Run), q.Seq))
		x.partial, x.high = x.partial || dropped, max(x.high, q.Seq)
		found++
	}
	return found, nil
}

// seqOf returns 0 for a run that the index does not have.
func (x *inboxIndex) seqOf(run string) uint64 {
	seq, _ := x.seqs.Get(run)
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
	if x.seqOf(run) == seq {
		x.seqs.Remove(run)
	}
}
