package kv

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

const scores bucket = "KEEL_SCORES"

// The limits on a run's scores. They keep its value under [bus.MaxInline], and keep one giver from taking all the room.
const (
	maxScores        = 100
	maxScoresOfGiver = 20
)

// ErrBadScore means that a score passes a limit.
var ErrBadScore = errors.New("bad score")

// ScoredRun is a run's scores, with as much about the run as lists and totals need to sort and group them.
type ScoredRun struct {
	Run string `json:"run"`
	// Seq is the sequence of its run.started.
	Seq uint64 `json:"seq"`
	// Usage is the row in which the run counts.
	Usage UsageKey `json:"usage"`
	// Scores has the oldest first.
	Scores []events.Score `json:"scores"`
}

// Owner returns whose the run is.
func (r ScoredRun) Owner() events.Owner {
	return events.Owner{Tenant: r.Usage.Tenant, User: r.Usage.User}
}

// OwnScores returns the scores that the run's own user gave.
func (r ScoredRun) OwnScores() []events.Score {
	return slices.DeleteFunc(slices.Clone(r.Scores), func(s events.Score) bool { return !s.IsFrom(r.Owner()) })
}

// scoresKey is a hash, so that no run's id, whoever typed it, can be a wildcard.
func scoresKey(run string) key { return key{bucket: scores, name: naming.Digest(run)} }

// Scores returns a run's scores, oldest first.
func (s *Store) Scores(ctx context.Context, run string) ([]events.Score, error) {
	scored, _, err := s.loadScores(ctx, run)
	return scored.Scores, err
}

func (s *Store) loadScores(ctx context.Context, run string) (ScoredRun, uint64, error) {
	scored, revision, err := load[ScoredRun](ctx, s, scoresKey(run))
	if errors.Is(err, bus.ErrNotFound) || errors.Is(err, bus.ErrNoStreams) {
		err = nil
	}
	return scored, revision, err
}

// ScoredRuns returns the runs that have scores and that keep accepts, by id. It reads them all.
func (s *Store) ScoredRuns(ctx context.Context, keep func(ScoredRun) bool) (map[string]ScoredRun, error) {
	kept := map[string]ScoredRun{}
	for msg, err := range s.bus.Streams.Scan(ctx, scores.stream(), ">", 0) {
		var scored ScoredRun
		if err == nil {
			scored, err = decode[ScoredRun](ctx, s, msg)
		}
		switch {
		case errors.Is(err, bus.ErrNotFound), errors.Is(err, bus.ErrNoStreams):
		case err != nil:
			return nil, fmt.Errorf("read the scores: %w", err)
		case keep(scored):
			kept[scored.Run] = scored
		default:
			delete(kept, scored.Run) // A run comes again if it is scored meanwhile.
		}
	}
	return kept, nil
}

// AddScore stores a score of a run, in place of any with the same name from the same giver.
// It returns [bus.ErrUnknownRun] if the run has not started, or [ErrBadScore].
func (s *Store) AddScore(ctx context.Context, run string, score events.Score) error {
	if err := score.Check(); err != nil {
		return fmt.Errorf("%w: %w", ErrBadScore, err)
	}
	scored, err := s.describeRun(ctx, run)
	if err != nil {
		return err
	}
	err = bus.ErrConflict
	for errors.Is(err, bus.ErrConflict) {
		err = s.swapScore(ctx, scored, score)
	}
	if err != nil {
		return err
	}
	// If the run was erased meanwhile, nothing would lead to its scores.
	_, err = s.bus.Runs.LastEvent(ctx, run)
	if errors.Is(err, bus.ErrNotFound) {
		return errors.Join(bus.ErrUnknownRun, s.EraseScores(ctx, run))
	}
	return err
}

func (s *Store) swapScore(ctx context.Context, scored ScoredRun, score events.Score) error {
	stored, revision, err := s.loadScores(ctx, scored.Run)
	if err == nil && revision == 0 {
		err = s.ensureLateBucket(ctx, scores, "The feedback on each run")
	}
	if err != nil {
		return err
	}
	byGiver := 0
	for _, earlier := range stored.Scores {
		sameGiver := earlier.By == score.By && earlier.Caller == score.Caller
		if sameGiver && earlier.Name == score.Name {
			continue
		}
		if sameGiver {
			byGiver++
		}
		scored.Scores = append(scored.Scores, earlier)
	}
	if len(scored.Scores) >= maxScores || byGiver >= maxScoresOfGiver {
		return fmt.Errorf("%w: a run takes %d scores, and %d from one giver; use a name that you have given before", ErrBadScore, maxScores, maxScoresOfGiver)
	}
	scored.Scores = append(scored.Scores, score)
	_, err = swap(ctx, s, scoresKey(scored.Run), scored, revision)
	return err
}

// describeRun reads a run's log as far as its first step, which names its spec.
func (s *Store) describeRun(ctx context.Context, run string) (scored ScoredRun, _ error) {
	for rec, err := range s.bus.Runs.Log(ctx, run, bus.Record{}) {
		if err != nil {
			return scored, err
		}
		switch e := rec.Event; d := e.Data.(type) {
		case events.RunStarted:
			usage := UsageKey{Day: e.Time.UTC().Format(time.DateOnly), Tenant: e.Tenant, User: e.User, Agent: e.Agent, Model: d.Model}
			scored = ScoredRun{Run: run, Seq: rec.Seq, Usage: usage}
		case events.StepStart:
			scored.Usage.Spec = shortSpec(d.Spec)
			return scored, nil
		}
	}
	if scored.Run == "" {
		return scored, bus.ErrUnknownRun
	}
	return scored, nil
}

// EraseScores removes a run's scores, if it has any.
func (s *Store) EraseScores(ctx context.Context, run string) error {
	for {
		if err := s.purgeKey(ctx, scoresKey(run)); !errors.Is(err, bus.ErrConflict) {
			return err
		}
	}
}
