package kv

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// HashSpec returns the name that a run pins an agent by.
func HashSpec(spec events.AgentSpec) (string, error) {
	encoded, err := json.Marshal(spec)
	if err != nil {
		return "", fmt.Errorf("encode the agent %s: %w", spec.Name, err)
	}
	sum := sha256.Sum256(encoded)
	return hex.EncodeToString(sum[:16]), nil
}

// SaveSpec stores an agent under its hash, unless it is there already.
func (s *Store) SaveSpec(ctx context.Context, hash string, spec events.AgentSpec) error {
	k := key{bucket: specs, name: hash, owner: events.Ref{Agent: spec.Name}}
	_, revision, err := load[events.AgentSpec](ctx, s, k)
	if errors.Is(err, bus.ErrNotFound) {
		_, err = swap(ctx, s, k, spec, revision)
	}
	if err != nil && !errors.Is(err, bus.ErrConflict) {
		return fmt.Errorf("pin the agent %s: %w", spec.Name, err)
	}
	return nil
}

// Spec returns the agent with a hash.
func (s *Store) Spec(ctx context.Context, hash string) (events.AgentSpec, error) {
	spec, _, err := load[events.AgentSpec](ctx, s, key{bucket: specs, name: hash})
	if err != nil {
		return spec, fmt.Errorf("the pinned agent %s: %w", hash, needed(err))
	}
	return spec, nil
}
