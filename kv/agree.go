package kv

import (
	"context"
	"errors"

	"github.com/keel-agents/keel/bus"
)

// Agree returns the first reading that any worker gave of a request. They all
// hear it, but one that was frozen hears it when the run has moved on.
func (s *Store) Agree(ctx context.Context, request, reading string) (string, error) {
	k := key{bucket: agreed, name: bus.Escape(request)}
	_, err := swap(ctx, s, k, reading, 0)
	if errors.Is(err, bus.ErrConflict) {
		reading, _, err = load[string](ctx, s, k)
	}
	return reading, err
}
