package kv

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/naming"
)

// ErrChainFull means that a cause has led to as many runs as it may.
var ErrChainFull = errors.New("one cause has led to too many runs")

// chainRuns is what one cause has led to.
type chainRuns struct {
	// Limit is the highest per_cause of the triggers in the chain, or 0 if none has one.
	Limit int `json:"limit"`
	// Runs are short digests, so that the longest list is stored inline.
	Runs []string `json:"runs"`
}

// JoinChain counts a run against its cause, or returns [ErrChainFull]. perCause is that
// of the run's trigger, or 0. A run is counted once, so it is safe to repeat. The count
// lasts for a day after the last run joined.
//
// Runs at the first depth are not counted. The cause alone bounds them, and an
// outside event then costs no write.
func (s *Store) JoinChain(ctx context.Context, link chain.Link, run string, perCause int) error {
	counts := link.Depth > 1
	if !counts && perCause == 0 {
		return nil
	}
	k := key{bucket: agreed, name: "chain." + naming.Digest(link.ID)}
	member := naming.Digest(run)[:12]
	for {
		c, revision, err := load[chainRuns](ctx, s, k)
		if err != nil && !errors.Is(err, bus.ErrNotFound) {
			return err
		}
		if slices.Contains(c.Runs, member) || !counts && perCause <= c.Limit {
			return nil
		}
		c.Limit = max(c.Limit, perCause)
		if counts {
			if limit := cmp.Or(c.Limit, chain.DefaultRuns); len(c.Runs) >= limit {
				return fmt.Errorf("%w: the runs that it triggered have led to %d more, which is the limit; "+
					"narrow a trigger's subject or filter, or raise its per_cause", ErrChainFull, limit)
			}
			c.Runs = append(c.Runs, member)
		}
		_, err = swap(ctx, s, k, c, revision)
		if !errors.Is(err, bus.ErrConflict) {
			return err
		}
	}
}
