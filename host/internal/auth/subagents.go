package auth

import (
	"context"
	"errors"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
)

// A sub-agent's run is part of the run that called it. So a key for some agents can read and cancel
// it, and answer its approvals, whichever agent it is. The key can start no work of that agent's itself.

// requireOnSubagent is [Client.RequireOnRun] for a run of an agent that the caller was not given.
func (c *Client) requireOnSubagent(ctx context.Context, p Permission, ref events.Ref) error {
	reached, err := c.descendsFromGiven(ctx, ref.Run)
	switch {
	case err != nil:
		return err
	case !reached:
		return keel.ErrUnknownRun
	case p == Operate:
		return c.RequireOnAgent(p, ref.Agent) // A fork is a new run of that agent, with any system prompt.
	}
	return c.id.require(p)
}

// reachesRun reports whether a run is within the caller's reach, by its own agent or through parent,
// the run that called it, if there is one.
func (c *Client) reachesRun(ctx context.Context, agent string, owner events.Owner, parent string) (bool, error) {
	if !c.id.reachesOwner(owner) {
		return false, nil
	}
	if c.id.reachesAgent(agent) {
		return true, nil
	}
	return c.descendsFromGiven(ctx, parent)
}

// descendsFromGiven reports whether a run, or one above it, is of an agent that the caller was given.
func (c *Client) descendsFromGiven(ctx context.Context, id string) (bool, error) {
	ctx, cancel := withoutValues(ctx)
	defer cancel()
	for id != "" {
		run, err := c.keel.Run(ctx, id)
		if errors.Is(err, keel.ErrUnknownRun) {
			return false, nil
		}
		if err != nil {
			return false, err
		}
		if c.id.reachesAgent(run.Agent) {
			return true, nil
		}
		id = run.ParentRun
	}
	return false, nil
}

// reachesEvents returns [Client.reachesRun] for one stream's events. It looks up each sub-agent's
// run once, and forgets it when it ends.
func (c *Client) reachesEvents(ctx context.Context) func(events.Event) (bool, error) {
	subagents := map[string]bool{}
	return func(e events.Event) (reached bool, err error) {
		if e.ParentRun == "" || !c.id.reachesOwner(e.Owner) {
			return c.id.reaches(e.Agent, e.Owner), nil
		}
		reached, known := subagents[e.Run]
		if !known {
			reached, err = c.reachesRun(ctx, e.Agent, e.Owner, e.ParentRun)
			subagents[e.Run] = reached
		}
		if e.Type() == events.TypeRunEnded {
			delete(subagents, e.Run)
		}
		return reached, err
	}
}

// withoutValues returns a context that ends with ctx. With a stream's values, what is read
// beside its events would be taken from its share of memory.
func withoutValues(ctx context.Context) (context.Context, context.CancelFunc) {
	plain, cancel := context.WithCancel(context.Background())
	stop := context.AfterFunc(ctx, cancel)
	return plain, func() {
		stop()
		cancel()
	}
}
