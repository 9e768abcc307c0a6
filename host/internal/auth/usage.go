package auth

import (
	"cmp"
	"context"
	"crypto/rand"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents/quota"
	"github.com/keel-agents/keel/events"
)

// Usage totals the usage that is within the caller's reach.
func (c *Client) Usage(ctx context.Context, f keel.UsageFilter) ([]keel.UsageTotal, error) {
	if (f.By == keel.ByModel || f.By == keel.BySpec) && !c.id.may(Inspect) {
		return nil, refuse(ErrForbidden, "the role %s may not group usage by %s", c.id.Role, f.By)
	}
	f.Match, f.OwnScores = c.id.reaches, !c.id.may(Inspect)
	return c.keel.Usage(ctx, f)
}

// releaseTimeout bounds giving back a reservation, which goes on even if the request has ended.
const releaseTimeout = 5 * time.Second

// promptWithinQuotas stores a prompt, or returns the [*events.QuotaExceeded] that refuses it.
func (c *Client) promptWithinQuotas(ctx context.Context, agent string, p keel.Prompt) (events.Ref, error) {
	if !c.quotas.Covers(events.Ref{Agent: agent, Owner: p.Caller.Owner()}) {
		return c.keel.Prompt(ctx, agent, p)
	}
	p.ID = cmp.Or(p.ID, rand.Text())
	var stored events.Ref
	exceeded, err := c.quotas.Reserve(ctx, p.Ref(agent))
	if exceeded != nil {
		return stored, exceeded
	}
	if err == nil {
		stored, err = c.keel.Prompt(ctx, agent, p)
	}
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseTimeout)
		defer cancel()
		_ = c.quotas.Release(ctx, p.Ref(agent), quota.NotStored) // At worst, it counts as one run.
	}
	return stored, err
}

// checkQuotas returns the [*events.QuotaExceeded] that refuses a fork or a retry of a run.
// A repeat of a request that was accepted passes.
func (c *Client) checkQuotas(ctx context.Context, run string, isRepeat func() (bool, error)) error {
	if !c.quotas.Any() {
		return nil
	}
	ref, err := c.keel.Locate(ctx, run)
	if err != nil {
		return err
	}
	exceeded, err := c.quotas.CheckRun(ctx, ref)
	if exceeded == nil {
		return err
	}
	if repeat, err := isRepeat(); repeat || err != nil {
		return err
	}
	return exceeded
}
