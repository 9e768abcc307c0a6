package auth

import (
	"context"
	"fmt"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
)

// Start returns a run's run.started, to a caller who may fork it. It returns [keel.ErrCannotTakeUp] for a run that is queued.
func (c *Client) Start(ctx context.Context, run string) (events.Event, error) {
	if err := c.RequireOnRun(ctx, Operate, run); err != nil {
		return events.Event{}, err
	}
	for first, err := range c.keel.Events(ctx, run) {
		return first, err
	}
	if _, err := c.keel.Run(ctx, run); err != nil {
		return events.Event{}, err
	}
	return events.Event{}, fmt.Errorf("%w: it has not started", keel.ErrCannotTakeUp)
}
