package keel

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/bus"
	"github.com/keel-agents/keel/internal/engine"
	"github.com/keel-agents/keel/internal/kv"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// ErrCannotTakeUp means that a run cannot be forked or retried as asked.
var ErrCannotTakeUp = engine.ErrCannotTakeUp

// Fork says where a fork leaves its run, and how it differs.
type Fork struct {
	// At is the first step to take again, from 1.
	At int `json:"at"`
	// Model is a model that the config names, or any "provider/id".
	Model string `json:"model,omitempty"`
	// System replaces the agent's system prompt for this run.
	System *string `json:"system,omitempty"`
	// Results replaces the output of calls before that step. A key is a call's id,
	// or the name of a tool that was called once.
	Results map[string]string `json:"results,omitempty"`
	// Session names the new session. By default it gets a name of its own.
	Session string `json:"session,omitempty"`
}

// Fork starts a run in a new session that has the turns before a run, and that
// run's steps before one. None of those runs again, and the original is untouched.
// The new steps follow today's config. If it is cut short, call it again.
func (c *Client) Fork(ctx context.Context, run string, f Fork) (events.Ref, error) {
	log, err := c.log(ctx, run)
	if err != nil {
		return events.Ref{}, err
	}
	order, err := engine.ForkOrder(log, f.At, f.Results)
	if err := cmp.Or(err, naming.Check("session's name", f.Session)); err != nil {
		return events.Ref{}, err
	}
	order.Origin.Model, order.Origin.System = cmp.Or(f.Model, order.Origin.Model), cmp.Or(f.System, order.Origin.System)
	// A name has one fork, however many calls race for it.
	id := engine.OrderID(events.OriginFork, naming.Digest(cmp.Or(f.Session, rand.Text())))
	ref := events.RefOf(log[0].Agent, f.Session, id)
	turns, err := c.store().Turns(ctx, log[0].Ref, order.After)
	if err == nil {
		err = c.foundFork(ctx, ref, turns)
	}
	if errors.Is(err, bus.ErrConflict) {
		err = fmt.Errorf("%w: %q; a fork needs a new one", ErrSessionExists, text.Line(ref.Session, 80))
	}
	if err != nil {
		return events.Ref{}, err
	}
	return c.submitOrder(ctx, ref, id, order)
}

// foundFork gives turns to a session that has had no prompt, or returns [bus.ErrConflict].
// One that has these very turns was left by a fork that was cut short, and will do.
func (c *Client) foundFork(ctx context.Context, ref events.Ref, turns []kv.Turn) error {
	// The inbox first, since a prompt leaves it only once the head has taken it.
	if _, err := c.bus.NextPrompt(ctx, ref); !errors.Is(err, bus.ErrNotFound) {
		return cmp.Or(err, bus.ErrConflict)
	}
	switch head, err := c.store().Head(ctx, ref); {
	case err != nil, head.Run != "":
		return cmp.Or(err, bus.ErrConflict)
	case len(turns) > 0 && head.Last == turns[len(turns)-1].ID:
		return nil
	default:
		return c.store().Found(ctx, ref, turns)
	}
}

// Retry takes up a run that did not complete: a new run in its session goes on
// from its last stored step, under today's config, and repeats no stored tool call.
//
// A run has only one retry. If that has failed too, it is the one to be taken
// up; otherwise it is returned, so Retry is safe to call again.
func (c *Client) Retry(ctx context.Context, run string) (events.Ref, error) {
	ref, order, err := c.planRetry(ctx, run)
	if err != nil || order.Origin == nil {
		return ref, err
	}
	return c.submitOrder(ctx, ref, engine.OrderID(events.OriginRetry, order.Origin.Run), order)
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
		order, err = engine.RetryOrder(log)
	}
	if err != nil {
		return ref, order, err
	}
	ref = events.RefOf(log[0].Agent, log[0].Session, engine.OrderID(events.OriginRetry, run))
	switch next, err := c.Run(ctx, ref.Run); {
	case errors.Is(err, ErrUnknownRun):
		return ref, order, nil
	case err != nil, next.Ended.IsZero(), next.Status == events.StatusCompleted:
		return ref, events.RunStarted{}, err
	default:
		return c.planRetry(ctx, ref.Run)
	}
}

func (c *Client) submitOrder(ctx context.Context, ref events.Ref, id string, order events.RunStarted) (events.Ref, error) {
	if err := c.store().SaveOrder(ctx, ref, order); err != nil {
		return events.Ref{}, err
	}
	// The text is only for listing it while it is queued.
	label := fmt.Sprintf("%s of %s: %s", order.Origin.Kind, order.Origin.Run, text.Line(order.Input, 200))
	return c.bus.Submit(ctx, ref.Agent, Prompt{ID: id, Session: ref.Session, Text: label})
}

// log returns a run's logged events, which are none if it is queued.
func (c *Client) log(ctx context.Context, run string) ([]events.Event, error) {
	var log []events.Event
	for rec, err := range c.bus.Log(ctx, run, bus.Record{}) {
		if err != nil {
			return nil, err
		}
		log = append(log, rec.Event)
	}
	if log != nil {
		return log, nil
	}
	_, err := c.bus.Locate(ctx, run)
	return nil, err
}
