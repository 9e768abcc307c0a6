package keel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

// ErrBadScore means that a score passes a limit, or that its run has not started yet.
var ErrBadScore = kv.ErrBadScore

// Score attaches feedback to a run that has started, however long ago, and returns it as stored.
// It replaces the score of that name from the same giver, so it is safe to repeat. The giver is
// score.By, and the caller of [Client.For]. It needs no runtime to be up.
//
// It returns [ErrUnknownRun] or [ErrBadScore].
func (c *Client) Score(ctx context.Context, run string, score events.Score) (events.Score, error) {
	if _, err := c.Locate(ctx, run); err != nil {
		return events.Score{}, err
	}
	score.By, score.Caller, score.Time = cmp.Or(score.By, c.caller.String()), c.caller, time.Now().UTC()
	err := c.store().AddScore(ctx, run, score)
	if errors.Is(err, ErrUnknownRun) {
		if _, err := c.Locate(ctx, run); err == nil {
			return events.Score{}, fmt.Errorf("%w: the run is still queued; score it once it has started", ErrBadScore)
		}
	}
	return score, err
}

// Scores returns a run's scores, oldest first, or [ErrUnknownRun].
func (c *Client) Scores(ctx context.Context, run string) ([]events.Score, error) {
	if _, err := c.Locate(ctx, run); err != nil {
		return nil, err
	}
	return c.store().Scores(ctx, run)
}
