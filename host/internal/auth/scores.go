package auth

import (
	"context"
	"slices"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
)

// Score attaches feedback to a run. A key's or a JWT's caller replaces score.By.
func (c *Client) Score(ctx context.Context, run string, score events.Score) (events.Score, error) {
	if err := c.RequireOnRun(ctx, Answer, run); err != nil {
		return events.Score{}, err
	}
	score.By = c.by(keel.Verdict{By: score.By})
	return c.keel.For(c.id.recorded()).Score(ctx, run, score)
}

// Scores returns a run's scores. A user gets only its own, since a reviewer's may quote what users cannot see.
func (c *Client) Scores(ctx context.Context, run string) ([]events.Score, error) {
	if err := c.RequireOnRun(ctx, Read, run); err != nil {
		return nil, err
	}
	scores, err := c.keel.Scores(ctx, run)
	if c.id.may(Inspect) {
		return scores, err
	}
	return slices.DeleteFunc(scores, func(s events.Score) bool { return !s.IsFrom(c.id.Owner()) }), err
}
