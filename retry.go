package keel

import (
	"context"
	"errors"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// Retry takes up a run that did not complete: a new run in its session goes on
// from its last stored step, under today's config, and repeats no stored tool call.
//
// A run has only one retry. If that has failed too, it is the one to be taken
// up; otherwise it is returned, so Retry is safe to call again.
func (c *Client) Retry(ctx context.Context, run string) (events.Ref, error) {
	return c.RetryWithID(ctx, run, "")
}

// RetryWithID is [Client.Retry] for a request that may come again after a lost reply.
// For a day, the same run and id give the same retry, even if that has failed meanwhile.
func (c *Client) RetryWithID(ctx context.Context, run, id string) (events.Ref, error) {
	if err := naming.Check("retry's id", id); err != nil {
		return events.Ref{}, err
	}
	ref, order, err := c.planRetry(ctx, run)
	if err != nil {
		return ref, err
	}
	if id != "" {
		first, err := c.store().Agree(ctx, naming.Digest("retry", run, id), ref.Run)
		if err != nil {
			return events.Ref{}, err
		}
		if first != ref.Run {
			return events.Ref{Agent: ref.Agent, Session: ref.Session, Run: first}, nil
		}
	}
	if order.Origin == nil {
		return ref, nil
	}
	return c.submitOrder(ctx, ref, agents.OrderID(events.OriginRetry, order.Origin.Run), order)
}

// CanRetry reports whether [Client.Retry] would start a run that takes up this
// very one. It is false, with no error, for a run that has been retried.
func (c *Client) CanRetry(ctx context.Context, run string) (bool, error) {
	_, order, err := c.planRetry(ctx, run)
	return err == nil && order.Origin != nil && order.Origin.Run == run, err
}

// planRetry returns no order if there is a retry that has not failed.
func (c *Client) planRetry(ctx context.Context, run string) (ref events.Ref, order events.RunStarted, err error) {
	log, err := c.log(ctx, run)
	if err == nil {
		order, err = agents.RetryOrder(log)
	}
	if err != nil {
		return ref, order, err
	}
	ref = agents.RetryOf(log[0].Ref)
	switch next, err := c.Run(ctx, ref.Run); {
	case errors.Is(err, ErrUnknownRun):
		return ref, order, nil
	case err != nil, next.Ended.IsZero(), next.Status == events.StatusCompleted:
		return ref, events.RunStarted{}, err
	default:
		return c.planRetry(ctx, ref.Run)
	}
}
