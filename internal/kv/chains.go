package kv

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/keel-agents/keel/internal/bus"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/naming"
)

// ErrChainFull means that a cause has led to as many runs as it may.
var ErrChainFull = errors.New("one cause has led to too many runs")

// JoinChain counts a run against its cause, or returns [ErrChainFull] if the cause
// has reached the limit. A run that has joined joins again for free, so it is safe to
// repeat. The count lasts for a day after the last run joined.
//
// Runs at the first depth are not counted. The cause alone bounds them, and an
// outside event then costs no write.
func (s *Store) JoinChain(ctx context.Context, link chain.Link, run string, limit int) error {
	if link.Depth <= 1 {
		return nil
	}
	k := key{bucket: agreed, name: "chain." + naming.Digest(link.ID)}
	member := naming.Digest(run)[:12] // Short, so that the longest list is stored inline.
	for {
		members, revision, err := load[[]string](ctx, s, k)
		switch {
		case err != nil && !errors.Is(err, bus.ErrNotFound):
			return err
		case slices.Contains(members, member):
			return nil
		case len(members) >= limit:
			return fmt.Errorf("%w: its triggered runs have started %d more, and the limit is %d", ErrChainFull, len(members), limit)
		}
		_, err = swap(ctx, s, k, append(members, member), revision)
		if !errors.Is(err, bus.ErrConflict) {
			return err
		}
	}
}
