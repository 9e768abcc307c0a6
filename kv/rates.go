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

// maxFreed keeps the list of reservations that were given back within one small value.
const maxFreed = 10_000

// schedule is the calls that are reserved under one rate limit.
type schedule struct {
	// Next is the first time that has never been reserved.
	Next time.Time `json:"next"`
	// Freed is earlier times that were given back, in order.
	Freed []time.Time `json:"freed,omitempty"`
}

// ReserveRate reserves the first free time under a provider's rate limit, and returns it. It
// may be now. Reservations are at least gap apart, whichever processes take them.
func (s *Store) ReserveRate(ctx context.Context, provider string, gap time.Duration) (at time.Time, err error) {
	err = s.changeSchedule(ctx, provider, gap, func(t *schedule) {
		if len(t.Freed) > 0 {
			at, t.Freed = t.Freed[0], t.Freed[1:]
		} else {
			at, t.Next = t.Next, t.Next.Add(gap)
		}
	})
	return at.UTC(), err
}

// ReleaseRate gives back a reservation that will not be used, so that another call can have it.
func (s *Store) ReleaseRate(ctx context.Context, provider string, gap time.Duration, at time.Time) error {
	return s.changeSchedule(ctx, provider, gap, func(t *schedule) {
		if i, freed := slices.BinarySearchFunc(t.Freed, at, time.Time.Compare); !freed && at.Before(t.Next) {
			t.Freed = slices.Insert(t.Freed, i, at)[:min(len(t.Freed)+1, maxFreed)]
		}
	})
}

func (s *Store) changeSchedule(ctx context.Context, provider string, gap time.Duration, change func(*schedule)) error {
	// A new limit starts a new queue, and does not wait behind the old one's.
	k := key{bucket: rates, name: fmt.Sprint(naming.Escape(provider), ".", int64(gap))}
	unlock, err := s.reserving.lock(ctx, k.name)
	if err != nil {
		return fmt.Errorf("the rate limit of %s: %w", provider, err)
	}
	defer unlock()
	for {
		t, revision, err := load[schedule](ctx, s, k)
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
