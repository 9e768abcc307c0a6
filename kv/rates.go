package kv

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
)

// maxFreed keeps the list of turns that were given back within one small value.
const maxFreed = 10_000

// turns is the queue under one rate limit.
type turns struct {
	Next time.Time `json:"next"`
	// Freed is earlier turns that were given back, in order.
	Freed []time.Time `json:"freed,omitempty"`
}

// Reserve takes a provider's first free turn, which may be now, and returns its
// time. Turns are at least gap apart, whichever processes take them.
func (s *Store) Reserve(ctx context.Context, provider string, gap time.Duration) (turn time.Time, err error) {
	err = s.changeTurns(ctx, provider, gap, func(t *turns) {
		if len(t.Freed) > 0 {
			turn, t.Freed = t.Freed[0], t.Freed[1:]
		} else {
			turn, t.Next = t.Next, t.Next.Add(gap)
		}
	})
	return turn.UTC(), err
}

// Release gives back a turn that will not be used.
func (s *Store) Release(ctx context.Context, provider string, gap time.Duration, turn time.Time) error {
	return s.changeTurns(ctx, provider, gap, func(t *turns) {
		if i, freed := slices.BinarySearchFunc(t.Freed, turn, time.Time.Compare); !freed && turn.Before(t.Next) {
			t.Freed = slices.Insert(t.Freed, i, turn)[:min(len(t.Freed)+1, maxFreed)]
		}
	})
}

func (s *Store) changeTurns(ctx context.Context, provider string, gap time.Duration, change func(*turns)) error {
	// A new limit starts a new queue, and does not wait behind the old one's.
	k := key{bucket: rates, name: fmt.Sprint(bus.Escape(provider), ".", int64(gap))}
	unlock, err := s.reserving.lock(ctx, k.name)
	if err != nil {
		return fmt.Errorf("the rate limit of %s: %w", provider, err)
	}
	defer unlock()
	for {
		t, revision, err := load[turns](ctx, s, k)
		if err == nil || errors.Is(err, bus.ErrNotFound) {
			now := time.Now()
			if t.Freed = slices.DeleteFunc(t.Freed, now.After); now.After(t.Next) {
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
