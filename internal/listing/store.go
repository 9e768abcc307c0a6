package listing

import (
	"context"
	"errors"
	"iter"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/iterate"
)

// storeLag is how long after its own time an event may be stored, with two machines' clocks.
const storeLag = 10 * time.Second

// runsFromStore emits what an index would answer to a query, by reading the log and the archive.
func runsFromStore(ctx context.Context, b *bus.Bus, q Query, emit func(Run) error) error {
	if q.Sort == SortNewest {
		return scan(ctx, b, q, emit)
	}
	// Every match is read before the first is known. Only its position is kept, to bound the memory.
	type ranked struct {
		Position
		id string
	}
	var all []ranked
	err := scan(ctx, b, q, func(run Run) error {
		all = append(all, ranked{q.Sort.Position(run), run.ID})
		return nil
	})
	if err != nil {
		return err
	}
	slices.SortFunc(all, func(a, b ranked) int { return b.compare(a.Position) })
	for _, run := range all {
		s, err := describe(ctx, b, run.id, false)
		if err == nil {
			err = emit(s.Run)
		}
		if err := ignoreErased(err); err != nil {
			return err
		}
	}
	return nil
}

func totalFromStore(ctx context.Context, b *bus.Bus, q Query) (totals Totals, _ error) {
	// byParent is what ended sub-agents spent. It counts only if their parent, which includes it
	// and comes later in the list, does not match.
	byParent := map[string]events.Usage{}
	err := scan(ctx, b, q, func(run Run) error {
		totals.Runs++
		delete(byParent, run.ID)
		if run.ParentRun != "" && !run.Ended.IsZero() {
			byParent[run.ParentRun] = byParent[run.ParentRun].Plus(run.Usage)
		} else {
			totals.Usage = totals.Usage.Plus(run.Usage)
		}
		return nil
	})
	for _, usage := range byParent {
		totals.Usage = totals.Usage.Plus(usage)
	}
	return totals, err
}

// scan emits the runs that a query asks for, newest first whatever its order.
func scan(ctx context.Context, b *bus.Bus, q Query, emit func(Run) error) error {
	f := q.Filter
	matches := f.matcher()
	// A start alone rules out most runs, which saves reading the rest of their logs.
	mayMatch := Filter{
		Agent: f.Agent, Agents: f.Agents, Session: f.Session, Tenant: f.Tenant, User: f.User, NoTenant: f.NoTenant,
		Sessions: f.Sessions, Origin: f.Origin, Trigger: f.Trigger, Labels: f.Labels, Since: f.Since, Until: f.Until,
	}.matcher()
	for start, err := range starts(ctx, b, q) {
		if err != nil || start.Event.Time.Add(storeLag).Before(f.Since) {
			return err
		}
		if first := Started(start, false); !q.includes(first.Run) || !mayMatch(first) {
			continue
		}
		s, err := summarize(ctx, b, start, f.needsLog())
		if err == nil && matches(s) && q.includes(s.Run) {
			err = emit(s.Run)
		}
		if err := ignoreErased(err); err != nil {
			return err
		}
	}
	return nil
}

// starts yields the run.started of each run that a query may ask for, newest first.
func starts(ctx context.Context, b *bus.Bus, q Query) iter.Seq2[bus.Record, error] {
	if len(q.Filter.Scores) > 0 {
		return scoredStarts(ctx, b, q)
	}
	if q.Filter.onlyUnended() {
		return unendedStarts(ctx, b)
	}
	from := q.Filter.Until
	if q.Sort == SortNewest && !q.AfterTime.IsZero() {
		from = q.AfterTime
	}
	return b.Runs.Starts(ctx, q.Filter.Agent, q.Filter.sessionKey(), seekTime(from, storeLag))
}

// seekTime returns where to begin reading a stream backwards, a margin after a time. That is the zero
// time, for its end, if there is no bound or one in the future, which may overflow the server's clock.
func seekTime(t time.Time, margin time.Duration) time.Time {
	if t.IsZero() || t.After(time.Now()) {
		return time.Time{}
	}
	return t.Add(margin)
}

func unendedStarts(ctx context.Context, b *bus.Bus) iter.Seq2[bus.Record, error] {
	return iterate.Over(func(emit func(bus.Record) error) error {
		runs, err := b.Runs.Unended(ctx)
		if err != nil {
			return err
		}
		seqs := map[string]Position{}
		for _, run := range runs {
			start, err := startOf(ctx, b, run)
			if err := ignoreErased(err); err != nil {
				return err
			}
			seqs[run] = Position{Seq: start.Seq}
		}
		slices.SortFunc(runs, func(a, b string) int { return seqs[b].compare(seqs[a]) })
		for _, run := range runs { // Each is read again, since all their prompts may not fit in memory.
			start, err := startOf(ctx, b, run)
			if err == nil {
				err = emit(start)
			}
			if err := ignoreErased(err); err != nil {
				return err
			}
		}
		return nil
	})
}

// Load folds all of a run's log. It returns [bus.ErrUnknownRun] if there is none.
func Load(ctx context.Context, b *bus.Bus, run string) (*Summary, error) {
	return describe(ctx, b, run, true)
}

func describe(ctx context.Context, b *bus.Bus, run string, withTerms bool) (*Summary, error) {
	start, err := startOf(ctx, b, run)
	if err != nil {
		return nil, err
	}
	return summarize(ctx, b, start, withTerms)
}

// startOf returns a run's first event, or [bus.ErrUnknownRun].
func startOf(ctx context.Context, b *bus.Bus, run string) (bus.Record, error) {
	for start, err := range b.Runs.Log(ctx, run, bus.Record{}) {
		return start, err
	}
	return bus.Record{}, bus.ErrUnknownRun
}

// summarize folds a run's log. Without withTerms it reads only the last event of a run that
// has ended, which gives all but the terms. It returns [bus.ErrUnknownRun] if the run has been erased.
func summarize(ctx context.Context, b *bus.Bus, start bus.Record, withTerms bool) (*Summary, error) {
	s := Started(start, withTerms)
	last, err := b.Runs.LastEvent(ctx, s.ID)
	if errors.Is(err, bus.ErrNotFound) {
		return nil, bus.ErrUnknownRun
	}
	if err != nil {
		return nil, err
	}
	if !withTerms && last.Event.Type() == events.TypeRunEnded {
		s.Apply(last)
		return s, nil
	}
	for rec, err := range b.Runs.Log(ctx, s.ID, start) {
		if errors.Is(err, bus.ErrLogRestarted) {
			return nil, bus.ErrUnknownRun
		}
		if err != nil {
			return nil, err
		}
		s.Apply(rec)
	}
	return s, nil
}
