package keel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

var (
	// ErrKeyExists means that a key of that name exists, and is not revoked.
	ErrKeyExists = errors.New("the key exists already")
	// ErrBadKey means that a field of a key is invalid.
	ErrBadKey = errors.New("cannot add the key")
	// ErrUnknownKey means that no key has that name.
	ErrUnknownKey = errors.New("no such key")
)

// Key describes a key to the HTTP API. See [kv.APIKey] for its fields.
type Key = kv.APIKey

// maxKeyAgents bounds a key's patterns, which are matched on every request.
const maxKeyAgents = 100

var keyName = regexp.MustCompile(`^[\p{L}\p{N}._@+-]{1,128}$`)

// AddKey makes a key to the HTTP API, and returns it. Only its hash is stored, so it cannot be
// had again. It works at once on every process, and is no credential for NATS.
//
// The key's user is its name. So a key that is added with the name and tenant of a revoked one
// has that one's runs and sessions, which is how to replace a key.
//
// It returns [ErrKeyExists], or [ErrBadKey] with the field that is invalid.
func (c *Client) AddKey(ctx context.Context, key Key) (string, error) {
	if err := checkKey(key); err != nil {
		return "", fmt.Errorf("%w: %w", ErrBadKey, err)
	}
	exists := fmt.Errorf("%w: %s; to replace it, revoke it and add it again", ErrKeyExists, key.Name)
	record, err := c.store().APIKey(ctx, kv.APIKeyID(key.Name))
	if err != nil {
		return "", err
	}
	if record.Key.Name != "" && record.Key.Revoked.IsZero() {
		return "", exists
	}
	key.Created, key.Revoked = time.Now().UTC(), time.Time{}
	record.Key = key
	secret := record.Issue()
	err = c.store().SaveAPIKey(ctx, record)
	if errors.Is(err, bus.ErrConflict) {
		return "", exists
	}
	if err != nil {
		return "", err
	}
	return secret, nil
}

func checkKey(key Key) error {
	switch {
	case !keyName.MatchString(key.Name):
		return fmt.Errorf("%q cannot be a key's name; use 1 to 128 letters, digits, and any of . _ - @ +", text.Line(key.Name, 80))
	case key.Role == "":
		return errors.New("a key needs a role: user, viewer, approver or operator")
	case len(key.Agents) > maxKeyAgents:
		return fmt.Errorf("the key has %d patterns for agents and the limit is %d; use globs such as support-*", len(key.Agents), maxKeyAgents)
	case !key.Expires.IsZero() && !key.Expires.After(time.Now()):
		return errors.New("the key would have expired already; give a time in the future")
	}
	for _, pattern := range key.Agents {
		if _, err := path.Match(pattern, ""); err != nil || pattern == "" || len(pattern) > 256 {
			return fmt.Errorf("%q is not an agent's name or a glob pattern, such as support-*, of up to 256 bytes", text.Line(pattern, 80))
		}
	}
	return events.Caller{Tenant: key.Tenant, User: key.Name, Role: key.Role}.Check()
}

// Keys returns the keys, sorted by name. Those that have expired or are revoked are among them.
func (c *Client) Keys(ctx context.Context) ([]Key, error) {
	records, err := c.store().APIKeys(ctx)
	var keys []Key
	for _, record := range records {
		keys = append(keys, record.Key)
	}
	slices.SortFunc(keys, func(a, b Key) int { return cmp.Compare(a.Name, b.Name) })
	return keys, err
}

// RevokeKey stops a key within 2 seconds on every process, and ends its open streams. Its runs go on.
// Its name stays reserved in its tenant, so that no identity provider's user of the same
// name gets its sessions. It is safe to repeat, and returns [ErrUnknownKey] if there is no such key.
func (c *Client) RevokeKey(ctx context.Context, name string) error {
	return c.changeKey(ctx, name, func(record kv.APIKeyRecord) error {
		if !record.Key.Revoked.IsZero() {
			return nil
		}
		record.Key.Revoked, record.Hash = time.Now().UTC(), nil
		return c.store().SaveAPIKey(ctx, record)
	})
}

// RemoveKey is [Client.RevokeKey], except that it keeps nothing of the key. An identity
// provider's user of that name and tenant is then let in, and has the key's runs and sessions.
func (c *Client) RemoveKey(ctx context.Context, name string) error {
	return c.changeKey(ctx, name, func(record kv.APIKeyRecord) error { return c.store().RemoveAPIKey(ctx, record) })
}

// changeKey calls change with a key's record, and again if another write came between.
func (c *Client) changeKey(ctx context.Context, name string, change func(kv.APIKeyRecord) error) error {
	for {
		record, err := c.store().APIKey(ctx, kv.APIKeyID(name))
		if err != nil {
			return err
		}
		if record.Key.Name == "" {
			return fmt.Errorf("%w: %s", ErrUnknownKey, text.Line(name, 80))
		}
		if err := change(record); !errors.Is(err, bus.ErrConflict) {
			return err
		}
	}
}
