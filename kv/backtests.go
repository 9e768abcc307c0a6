package kv

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"slices"
	"strconv"
	"time"

	"github.com/keel-agents/keel/backtest"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// backtests has each kept report under report.<id>, with no summary. All that has a user's text is
// under the run that it came from, as <agent>.<session>.<run>.…, and is erased with that run.
const backtests bucket = "KEEL_BACKTESTS"

func reportKey(id string) key { return key{bucket: backtests, name: "report." + id} }

func backtestKey(run events.Ref, part string) key {
	name := naming.Escape(run.Agent) + "." + naming.Escape(run.SessionKey()) + "." + naming.Escape(run.Run) + "." + part
	return key{bucket: backtests, name: name, owner: run}
}

// SaveBacktest stores a report in place of any with its id, and leaves out its summary. The first
// creates the bucket, so it must come before the backtest's results and answers.
func (s *Store) SaveBacktest(ctx context.Context, report backtest.Report) error {
	if err := s.ensureLateBucket(ctx, backtests, "The reports of backtests, and the answers that unfinished ones have paid for"); err != nil {
		return err
	}
	report.Summary = backtest.Summary{}
	return put(ctx, s, reportKey(naming.Escape(report.ID)), report)
}

// Backtest returns a report with no summary, or [bus.ErrNotFound].
func (s *Store) Backtest(ctx context.Context, id string) (backtest.Report, error) {
	report, _, err := load[backtest.Report](ctx, s, reportKey(naming.Escape(id)))
	if errors.Is(err, bus.ErrNoStreams) {
		err = bus.ErrNotFound
	}
	return report, err
}

// Backtests returns the reports with no summaries, newest first.
func (s *Store) Backtests(ctx context.Context) ([]backtest.Report, error) {
	all, err := loadAll[backtest.Report](ctx, s, reportKey("*"))
	if errors.Is(err, bus.ErrNoStreams) {
		return nil, nil
	}
	slices.SortFunc(all, func(a, b backtest.Report) int { return cmp.Compare(b.ID, a.ID) })
	return all, err
}

// SaveBacktestResult adds a run's result to a report. It stores nothing for a run that the store does not have.
func (s *Store) SaveBacktestResult(ctx context.Context, id string, result backtest.Result) error {
	return putWhileRunLasts(ctx, s, backtestKey(result.Ref, "result."+naming.Escape(id)), result)
}

// BacktestResults yields a report's results in the order in which they were saved, from after a Cursor or 0.
func (s *Store) BacktestResults(ctx context.Context, id string, after uint64) iter.Seq2[backtest.Result, error] {
	return func(yield func(backtest.Result, error) bool) {
		for msg, err := range s.bus.Streams.Scan(ctx, backtests.stream(), backtests.subject("*.*.*.result."+naming.Escape(id)), after) {
			var result backtest.Result
			if err == nil {
				result, err = decode[backtest.Result](ctx, s, msg)
			}
			if errors.Is(err, bus.ErrNotFound) || errors.Is(err, bus.ErrNoStreams) {
				continue
			}
			result.Cursor = strconv.FormatUint(msg.Seq, 10)
			if !yield(result, err) {
				return
			}
		}
	}
}

// PaidAnswer is a model's answer that a backtest has paid for.
type PaidAnswer struct {
	Response events.LLMResponse `json:"response"`
	Took     time.Duration      `json:"took"`
}

// SavePaidAnswer keeps the answer to a request that was made for a run, for a candidate.
// Both names must be valid tokens of a subject. It stores nothing for a run that the store does not have.
func (s *Store) SavePaidAnswer(ctx context.Context, run events.Ref, candidate, request string, answer PaidAnswer) error {
	return putWhileRunLasts(ctx, s, backtestKey(run, "answer."+candidate+"."+request), answer)
}

// PaidAnswer returns what [Store.SavePaidAnswer] stored, or [bus.ErrNotFound].
func (s *Store) PaidAnswer(ctx context.Context, run events.Ref, candidate, request string) (PaidAnswer, error) {
	answer, _, err := load[PaidAnswer](ctx, s, backtestKey(run, "answer."+candidate+"."+request))
	if errors.Is(err, bus.ErrNoStreams) {
		err = bus.ErrNotFound
	}
	return answer, err
}

// RemovePaidAnswers removes those of a run for a candidate.
func (s *Store) RemovePaidAnswers(ctx context.Context, run events.Ref, candidate string) error {
	return s.purgeIfAny(ctx, backtestKey(run, "answer."+candidate+".*"))
}

// EraseBacktestsOf removes a run's results and answers from every backtest.
func (s *Store) EraseBacktestsOf(ctx context.Context, run events.Ref) error {
	return s.purgeIfAny(ctx, backtestKey(run, ">"))
}

// purgeIfAny looks first, since most runs have nothing to purge, and a purge costs a flush.
func (s *Store) purgeIfAny(ctx context.Context, pattern key) error {
	_, err := s.bus.Streams.Last(ctx, pattern.bucket.stream(), pattern.subject())
	if errors.Is(err, bus.ErrNotFound) || errors.Is(err, bus.ErrNoStreams) {
		return nil
	}
	if err != nil {
		return err
	}
	return s.bus.Streams.Purge(ctx, pattern.bucket.stream(), pattern.subject(), 0)
}

// putWhileRunLasts stores a value only if its owner's log exists. It looks again afterwards, since an
// erasure that ended between the first look and the write would have missed the value.
func putWhileRunLasts[T any](ctx context.Context, s *Store, k key, value T) error {
	last, err := s.bus.Runs.LastEvent(ctx, k.owner.Run)
	if errors.Is(err, bus.ErrNotFound) || err == nil && last.Event.Ref != k.owner {
		return nil
	}
	if err != nil {
		return err
	}
	if err := put(ctx, s, k, value); err != nil {
		return err
	}
	if _, err := s.bus.Runs.LastEvent(ctx, k.owner.Run); !errors.Is(err, bus.ErrNotFound) {
		return err
	}
	blobs, err := s.bus.Blobs.List(ctx, k.owner)
	return errors.Join(err, s.EraseBacktestsOf(ctx, k.owner), s.bus.Blobs.Remove(ctx, blobs))
}
