package keel

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// ErrCannotTakeUp means that a run cannot be forked or retried as asked.
var ErrCannotTakeUp = agents.ErrCannotTakeUp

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
	// Live lets calls that are not idempotent run as in any other run, though the original may have made them.
	Live bool `json:"live,omitempty"`
	// ID makes the fork safe to ask for again: the same run, session and id give the same fork.
	ID string `json:"id,omitempty"`
}

// Fork starts a run in a new session that has the turns before a run, and that
// run's steps before one. None of those runs again, and the original is untouched.
// The new steps follow today's config, and unless the fork is live, each of their calls
// that is not idempotent waits for approval. If Fork is cut short, call it again.
func (c *Client) Fork(ctx context.Context, run string, f Fork) (events.Ref, error) {
	log, err := c.log(ctx, run)
	if err != nil {
		return events.Ref{}, err
	}
	order, err := agents.ForkOrder(log, f.At, f.Results)
	if err := cmp.Or(err, naming.Check("session's name", f.Session), naming.Check("fork's id", f.ID)); err != nil {
		return events.Ref{}, err
	}
	order.Origin.Model, order.Origin.System = cmp.Or(f.Model, order.Origin.Model), cmp.Or(f.System, order.Origin.System)
	order.Origin.Key, order.Lineage = f.ID, &events.Lineage{ForkOf: run, Live: f.Live}
	id := f.promptID(run)
	ref := events.RefOf(log[0].Agent, f.Session, id)
	turns, err := c.store().Turns(ctx, log[0].Ref, order.After)
	if err != nil {
		return events.Ref{}, err
	}
	err = c.foundFork(ctx, ref, turns)
	if errors.Is(err, bus.ErrConflict) {
		err = c.foundFork(ctx, ref, turns) // The same request may have stored the same turns just then.
	}
	switch {
	case errors.Is(err, bus.ErrConflict):
		return c.repeatedFork(ctx, ref, *order.Origin)
	case err != nil:
		return events.Ref{}, err
	default:
		return c.submitOrder(ctx, ref, id, order)
	}
}

// promptID is the same for calls that must not make two forks, however they race.
func (f Fork) promptID(run string) string {
	key := naming.Digest(f.Session)
	if f.Session == "" {
		key = naming.Digest(run, cmp.Or(f.ID, rand.Text()))
	}
	return agents.OrderID(events.OriginFork, key)
}

// foundFork gives turns to a session that has had no prompt, or returns [bus.ErrConflict].
// One that has these very turns was left by a fork that was cut short, and will do.
func (c *Client) foundFork(ctx context.Context, ref events.Ref, turns []kv.Turn) error {
	// The inbox first, since a prompt leaves it only once the head has taken it.
	if _, err := c.bus.Inbox.Next(ctx, ref); !errors.Is(err, bus.ErrNotFound) {
		return cmp.Or(err, bus.ErrConflict)
	}
	last := ""
	if len(turns) > 0 {
		last = turns[len(turns)-1].ID
	}
	switch head, err := c.store().Head(ctx, ref); {
	case err != nil, head.Run != "":
		return cmp.Or(err, bus.ErrConflict)
	case head.Exists() && head.Last == last:
		return nil
	default:
		return c.store().Found(ctx, ref, turns)
	}
}

// repeatedFork returns the fork in a session that is in use, if the same request made it.
func (c *Client) repeatedFork(ctx context.Context, ref events.Ref, wanted events.Origin) (events.Ref, error) {
	started, err := c.startOf(ctx, ref)
	if err != nil {
		return events.Ref{}, err
	}
	if made := started.Origin; made != nil && wanted.Key != "" && made.Key == wanted.Key && made.Run == wanted.Run {
		return ref, nil
	}
	return events.Ref{}, fmt.Errorf("%w: %q; a fork needs a new one", ErrSessionExists, text.Line(ref.Session, 80))
}

// startOf returns how a fork starts, whether it is queued or has begun. It is empty if there is no such fork.
func (c *Client) startOf(ctx context.Context, ref events.Ref) (events.RunStarted, error) {
	// The order first, since it is removed only once the log has its place.
	order, err := c.store().Order(ctx, ref)
	if !errors.Is(err, bus.ErrNotFound) {
		return order, err
	}
	for rec, err := range c.bus.Runs.Log(ctx, ref.Run, bus.Record{}) {
		started, _ := rec.Event.Data.(events.RunStarted)
		return started, err
	}
	return events.RunStarted{}, nil
}

func (c *Client) submitOrder(ctx context.Context, ref events.Ref, id string, order events.RunStarted) (events.Ref, error) {
	if err := c.store().SaveOrder(ctx, ref, order); err != nil {
		return events.Ref{}, err
	}
	// The text is only for listing it while it is queued.
	label := fmt.Sprintf("%s of %s: %s", order.Origin.Kind, order.Origin.Run, text.Line(order.Input, 200))
	return c.bus.Inbox.Submit(ctx, ref.Agent, Prompt{ID: id, Session: ref.Session, Text: label})
}

// log returns a run's logged events, which are none if it is queued.
func (c *Client) log(ctx context.Context, run string) ([]events.Event, error) {
	var log []events.Event
	for rec, err := range c.bus.Runs.Log(ctx, run, bus.Record{}) {
		if err != nil {
			return nil, err
		}
		log = append(log, rec.Event)
	}
	if log != nil {
		return log, nil
	}
	_, err := c.bus.Runs.Locate(ctx, run)
	return nil, err
}
