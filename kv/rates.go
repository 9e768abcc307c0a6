package kv

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/keel-agents/keel/bus"
)

// Reserve takes a provider's next free turn, which may be now, and returns its
// time. Turns are at least gap apart, whichever processes take them.
func (s *Store) Reserve(ctx context.Context, provider string, gap time.Duration) (time.Time, error) {
	// Within a process, taking turns here is far cheaper than losing races.
	s.reserving.Lock()
	defer s.reserving.Unlock()
	k := key{bucket: rates, name: bus.Escape(provider)}
	for {
		turn, revision, err := load[time.Time](ctx, s, k)
		if err == nil || errors.Is(err, bus.ErrNotFound) {
			if now := time.Now(); now.After(turn) {
				turn = now
			}
			_, err = swap(ctx, s, k, turn.Add(gap), revision)
		}
		if err == nil {
			return turn.UTC(), nil
		}
		if !errors.Is(err, bus.ErrConflict) {
			return time.Time{}, fmt.Errorf("reserve a request to %s: %w", provider, err)
		}
	}
}
