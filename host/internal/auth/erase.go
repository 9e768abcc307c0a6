package auth

import (
	"context"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
)

// EraseUser erases a user within the caller's reach. One of another tenant is [keel.ErrUnknownSession].
func (c *Client) EraseUser(ctx context.Context, user events.Owner, opts keel.EraseOptions) (keel.Erased, error) {
	if err := c.Require(Operate); err != nil {
		return keel.Erased{}, err
	}
	if len(c.id.agents) > 0 {
		return keel.Erased{}, refuse(ErrForbidden, "an erasure reaches every agent, so it needs a key with no limit to some")
	}
	if err := user.Caller().Check(); err != nil {
		return keel.Erased{}, refuse(ErrInvalid, "%v", err)
	}
	if !c.id.reaches("", user) {
		return keel.Erased{}, keel.ErrUnknownSession
	}
	return c.keel.EraseUser(ctx, user.Tenant, user.User, opts)
}
