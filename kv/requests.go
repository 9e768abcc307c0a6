package kv

import (
	"context"
	"errors"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// requestKey is only a digest, so it holds nothing that an erasure must find.
func requestKey(owner events.Owner, request string) key {
	return key{bucket: agreed, name: "request." + naming.Digest(owner.Tenant, owner.User, request)}
}

// SaveRequest records, for a day, the id of what an owner's request led to, in place of any that the same
// request led to before. It is for clients that repeat a request with no id of their own.
func (s *Store) SaveRequest(ctx context.Context, owner events.Owner, request, id string) error {
	return put(ctx, s, requestKey(owner, request), id)
}

// Request returns the id that [Store.SaveRequest] last recorded, or "".
func (s *Store) Request(ctx context.Context, owner events.Owner, request string) (string, error) {
	id, _, err := load[string](ctx, s, requestKey(owner, request))
	if errors.Is(err, bus.ErrNotFound) {
		return "", nil
	}
	return id, err
}
