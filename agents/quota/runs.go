package quota

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
)

// These keep an account's count small.
const (
	// mostRecent is how many starts it remembers. A run that a kill interrupts before its run.started
	// counts twice if more than that start before it is tried again.
	mostRecent = 256
	// mostQueued is how many prompts may hold a reservation. Any more are counted when they start.
	mostQueued = 512
)

// NotStored is the sequence of a prompt that is not in the inbox.
const NotStored = 0

// Reserve counts a prompt that is about to be stored, or returns the quota that refuses it. A repeat
// of one that is stored passes, and is not counted. If storing it fails, call [Gate.Release].
func (g *Gate) Reserve(ctx context.Context, ref events.Ref) (*events.QuotaExceeded, error) {
	exceeded, err := g.count(ctx, ref, NotStored, func(c *kv.RunCount, run string) bool {
		if slices.Contains(c.Queued, run) || len(c.Queued) >= mostQueued {
			return false
		}
		c.Queued = append(c.Queued, run)
		return true
	})
	if exceeded == nil {
		return nil, err
	}
	if _, err := g.bus.Runs.Locate(ctx, ref.Run); !errors.Is(err, bus.ErrUnknownRun) {
		return nil, err
	}
	return exceeded, nil
}

// Start counts a run that is about to start, or returns the quota that refuses it. It is safe to repeat
// with the same promptSeq, which is its prompt's sequence in the inbox.
func (g *Gate) Start(ctx context.Context, ref events.Ref, promptSeq uint64) (*events.QuotaExceeded, error) {
	return g.count(ctx, ref, promptSeq, func(c *kv.RunCount, run string) bool {
		c.Queued = without(c.Queued, run)
		c.Started++
		c.Recent = append(c.Recent[max(len(c.Recent)+1-mostRecent, 0):], startID(run, promptSeq))
		return true
	})
}

// count has add count a run in each of its accounts that limits runs, if all its quotas have room.
func (g *Gate) count(ctx context.Context, ref events.Ref, promptSeq uint64, add func(c *kv.RunCount, run string) bool) (*events.QuotaExceeded, error) {
	if !g.Covers(ref) {
		return nil, nil
	}
	all, err := g.current(ctx, ref)
	if err != nil {
		return nil, err
	}
	// After the balances, which must not include the run itself.
	if started, err := g.hasStarted(ctx, ref); started || err != nil {
		return nil, err
	}
	exceeded, run := firstSpent(all, false), shortID(ref)
	limits := limitsOnRuns(all)
	for i := 0; i < len(limits) && exceeded == nil; i++ {
		b := limits[i]
		err := g.store.ChangeRunCount(ctx, b.account, func(c *kv.RunCount) bool {
			if c.Since < b.since {
				*c = kv.RunCount{Since: b.since}
			}
			c.Started = max(c.Started, b.used.runs) // The log has sub-agents' runs too, and those from before there was a quota.
			exceeded = nil
			switch {
			case g.isCounted(ctx, c, ref, promptSeq):
				return false
			case !slices.Contains(c.Queued, run) && c.Started+len(c.Queued) >= b.Runs:
				exceeded = b.exceeded("runs", float64(b.Runs))
				return false
			}
			return add(c, run)
		})
		if err != nil {
			return nil, err
		}
	}
	if exceeded == nil {
		return nil, nil
	}
	return exceeded, g.Release(ctx, ref, promptSeq)
}

// isCounted reports whether a count has this very start. The run's id is not enough: once its session
// is deleted, the same prompt makes a new run with that id, and could do so for ever.
func (g *Gate) isCounted(ctx context.Context, c *kv.RunCount, ref events.Ref, promptSeq uint64) bool {
	run := shortID(ref)
	if promptSeq != NotStored {
		return slices.Contains(c.Recent, startID(run, promptSeq))
	}
	if !slices.ContainsFunc(c.Recent, func(start string) bool { return strings.HasPrefix(start, run) }) {
		return false
	}
	_, err := g.bus.Runs.Locate(ctx, ref.Run)
	return !errors.Is(err, bus.ErrUnknownRun) // After another error, its start decides.
}

// Release takes a prompt that will not run out of the counts. It does nothing if its run has started.
func (g *Gate) Release(ctx context.Context, ref events.Ref, promptSeq uint64) error {
	limits := limitsOnRuns(g.balances(ref))
	if len(limits) == 0 {
		return nil
	}
	if started, err := g.hasStarted(ctx, ref); started || err != nil {
		return err
	}
	run := shortID(ref)
	start := startID(run, promptSeq)
	for _, b := range limits {
		err := g.store.ChangeRunCount(ctx, b.account, func(c *kv.RunCount) bool {
			queued, started := slices.Contains(c.Queued, run), slices.Contains(c.Recent, start)
			if started {
				c.Started--
			}
			c.Queued, c.Recent = without(c.Queued, run), without(c.Recent, start)
			return queued || started
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (g *Gate) hasStarted(ctx context.Context, ref events.Ref) (bool, error) {
	_, err := g.bus.Runs.LastEvent(ctx, ref.Run)
	if errors.Is(err, bus.ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}

// limitsOnRuns returns the lowest limit on runs of each account. The narrowest account comes first, so
// that a user who is past a quota never takes room in the tenant's, even for a moment.
func limitsOnRuns(all []balance) (limits []balance) {
	for _, per := range []string{perUser, perTenant, perAgent} {
		for _, b := range all {
			if b.Per != per || b.Runs == 0 {
				continue
			}
			if i := slices.IndexFunc(limits, func(l balance) bool { return l.account == b.account }); i >= 0 {
				limits[i].Runs = min(limits[i].Runs, b.Runs)
			} else {
				limits = append(limits, b)
			}
		}
	}
	return limits
}

func shortID(ref events.Ref) string { return naming.Digest(ref.Run)[:12] }

func startID(run string, promptSeq uint64) string { return run + strconv.FormatUint(promptSeq, 36) }

func without(runs []string, run string) []string {
	return slices.DeleteFunc(runs, func(other string) bool { return other == run })
}
