package auth

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// Profile is who a caller is, and what its credentials allow.
type Profile struct {
	events.Caller
	// Agents is glob patterns for the only agents that it reaches, if there are any.
	Agents []string `json:"agents,omitempty"`
	// Expires is when its key or JWT stops working. If it is zero, that is never.
	Expires time.Time `json:"expires,omitzero"`
	// May names its permissions.
	May []string `json:"may"`
}

var permissionNames = []string{Administer: "administer", Operate: "operate", Converse: "converse", Answer: "answer", Inspect: "inspect", Read: "read"}

// Profile describes the caller to itself.
func (c *Client) Profile() Profile {
	profile := Profile{Caller: c.id.Caller, Agents: c.id.agents, Expires: c.id.expires.UTC()}
	for p, name := range permissionNames {
		if c.id.may(Permission(p)) {
			profile.May = append(profile.May, name)
		}
	}
	return profile
}

// Keys returns the keys that reach no more than the caller does, sorted by name.
func (c *Client) Keys(ctx context.Context) ([]keel.Key, error) {
	if err := c.id.require(Operate); err != nil {
		return nil, err
	}
	keys, err := c.keel.Keys(ctx)
	return slices.DeleteFunc(keys, func(key keel.Key) bool { return !c.id.covers(key) }), err
}

// AddKey makes a key, and returns it. A key that names no tenant, agents or expiry gets the caller's own.
// One that would reach more than the caller, or outlast its credentials, is [ErrForbidden].
func (c *Client) AddKey(ctx context.Context, key keel.Key) (string, error) {
	if err := c.id.require(Operate); err != nil {
		return "", err
	}
	key.Tenant, key.Expires = cmp.Or(key.Tenant, c.id.Tenant), cmp.Or(key.Expires, c.id.expires).UTC()
	if len(key.Agents) == 0 {
		key.Agents = c.id.agents
	}
	switch {
	case !c.id.coversTenant(key.Tenant):
		return "", refuse(ErrForbidden, "you can make keys only for the tenant %s", c.id.Tenant)
	case !c.id.coversAgents(key.Agents):
		return "", refuse(ErrForbidden, "you can make keys only for %s; give those patterns, or names that match them", strings.Join(c.id.agents, ", "))
	case !c.id.expires.IsZero() && key.Expires.After(c.id.expires):
		return "", refuse(ErrForbidden, "a key cannot outlast your own credentials, which expire at %s", c.id.expires.UTC().Format(time.RFC3339))
	}
	// Replacing another tenant's revoked key would end the reservation of its user's name.
	record, err := c.store.APIKey(ctx, kv.APIKeyID(key.Name))
	if err != nil {
		return "", err
	}
	if record.Key.Name != "" && !c.id.covers(record.Key) {
		return "", fmt.Errorf("%w: %s; names are unique over all tenants, so choose another", keel.ErrKeyExists, key.Name)
	}
	return c.keel.AddKey(ctx, key)
}

// RevokeKey stops one of [Client.Keys]. Any other is [keel.ErrUnknownKey].
func (c *Client) RevokeKey(ctx context.Context, name string) error {
	if err := c.id.require(Operate); err != nil {
		return err
	}
	record, err := c.store.APIKey(ctx, kv.APIKeyID(name))
	if err != nil {
		return err
	}
	if record.Key.Name == "" || !c.id.covers(record.Key) {
		return fmt.Errorf("%w: %s", keel.ErrUnknownKey, text.Line(name, 80))
	}
	return c.keel.RevokeKey(ctx, name)
}

// covers reports whether an operator reaches all that a key does.
func (id identity) covers(key keel.Key) bool {
	return id.coversTenant(key.Tenant) && id.coversAgents(key.Agents)
}

func (id identity) coversTenant(tenant string) bool {
	return id.reachesAllTenants() || tenant == id.Tenant
}

// coversAgents takes a glob only if it is one of the identity's own. Matching it as a
// name would not do: "?" matches the pattern "*", which reaches every agent.
func (id identity) coversAgents(patterns []string) bool {
	if len(id.agents) == 0 {
		return true
	}
	for _, pattern := range patterns {
		isName := !strings.ContainsAny(pattern, `*?[\`)
		covered := slices.Contains(id.agents, pattern) || isName && id.reachesAgent(pattern)
		if !covered {
			return false
		}
	}
	return len(patterns) > 0
}
