package kv

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/naming"
)

// maxFreed keeps the list of slots that were given back within one small value.
const maxFreed = 10_000

// slots is the schedule of calls under one rate limit.
type slots struct {
	// Next is the first slot that has never been reserved.
	Next time.Time `json:"next"`
	// Freed is earlier slots that were given back, in order.
	Freed []time.Time `json:"freed,omitempty"`
}

// ReserveSlot takes the first free slot under a provider's rate limit, and returns its time,
// which may be now. Slots are at least gap apart, whichever processes take them.
func (s *Store) ReserveSlot(ctx context.Context, provider string, gap time.Duration) (slot time.Time, err error) {
	err = s.changeSlots(ctx, provider, gap, func(t *slots) {
		if len(t.Freed) > 0 {
			slot, t.Freed = t.Freed[0], t.Freed[1:]
		} else {
			slot, t.Next = t.Next, t.Next.Add(gap)
		}
	})
	return slot.UTC(), err
}

// ReleaseSlot gives back a slot that will not be used, so that another call can have it.
func (s *Store) ReleaseSlot(ctx context.Context, provider string, gap time.Duration, slot time.Time) error {
	return s.changeSlots(ctx, provider, gap, func(t *slots) {
		if i, freed := slices.BinarySearchFunc(t.Freed, slot, time.Time.Compare); !freed && slot.Before(t.Next) {
			t.Freed = slices.Insert(t.Freed, i, slot)[:min(len(t.Freed)+1, maxFreed)]
		}
	})
}

func (s *Store) changeSlots(ctx context.Context, provider string, gap time.Duration, change func(*slots)) error {
	// A new limit starts a new queue, and does not wait behind the old one's.
	k := key{bucket: rates, name: fmt.Sprint(naming.Escape(provider), ".", int64(gap))}
	unlock, err := s.reserving.lock(ctx, k.name)
	if err != nil {
		return fmt.Errorf("the rate limit of %s: %w", provider, err)
	}
	defer unlock()
	for {
		t, revision, err := load[slots](ctx, s, k)
		if err == nil || errors.Is(err, bus.ErrNotFound) {
			now := time.Now()
			t.Freed = slices.DeleteFunc(t.Freed, now.After)
			if now.After(t.Next) {
				t.Next = now
			}
			change(&t)
			_, err = swap(ctx, s, k, t, revision)
		}
		if err == nil {
			return nil
		}
		if !errors.Is(err, bus.ErrConflict) {
			return fmt.Errorf("the rate limit of %s: %w", provider, err)
		}
	}
}

// rateLease is how long one change to a rate limit may keep the next one waiting.
const rateLease = 250 * time.Millisecond

// rateLocks serializes the changes that one process makes to each rate limit, which is far
// cheaper than losing races. The guarded write is what keeps them correct, so a slow holder
// can safely lose its lock. The zero value is ready.
type rateLocks struct {
	// byKey holds a channel with room for one holder.
	byKey sync.Map
}

func (l *rateLocks) lock(ctx context.Context, key string) (unlock func(), err error) {
	entry, _ := l.byKey.LoadOrStore(key, make(chan struct{}, 1))
	holder := entry.(chan struct{})
	select {
	case holder <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	release := sync.OnceFunc(func() { <-holder })
	expiry := time.AfterFunc(rateLease, release)
	return func() {
		expiry.Stop()
		release()
	}, nil
}
