package kv

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
)

// mcpChanges is a bucket of its own because its values may hold secrets, which clients must not read.
const mcpChanges bucket = "KEEL_MCP"

// MCPChange is the last request to add or remove the MCP server of a name.
type MCPChange struct {
	Name string `json:"name"`
	// Entry is the request's JSON, with its variables not filled in. It is empty for a removal.
	Entry []byte `json:"entry,omitempty"`
	// Overrides is a hash of the config's entry of that name at the time, or "" if it had none.
	Overrides string `json:"overrides,omitempty"`
}

func mcpKey(name string) key { return key{bucket: mcpChanges, name: bus.Escape(name)} }

// ProvisionMCP creates the bucket of changes if it is missing.
func (s *Store) ProvisionMCP(ctx context.Context, replicas int) error {
	return s.ensureBucket(ctx, jetstream.KeyValueConfig{
		Bucket: string(mcpChanges), Description: "The MCP servers that requests have added or removed", Replicas: replicas,
	})
}

// SaveMCPChange stores a change in place of any other to its server.
func (s *Store) SaveMCPChange(ctx context.Context, change MCPChange) error {
	return put(ctx, s, mcpKey(change.Name), change)
}

// RemoveMCPChange leaves a server to the config again.
func (s *Store) RemoveMCPChange(ctx context.Context, name string) error {
	return s.bus.Purge(ctx, mcpChanges.stream(), mcpChanges.subject(mcpKey(name).name))
}

// MCPChanges returns the changes by their servers' names.
func (s *Store) MCPChanges(ctx context.Context) (map[string]MCPChange, error) {
	changes := map[string]MCPChange{}
	for msg, err := range s.bus.Walk(ctx, mcpChanges.stream(), mcpChanges.subject("*"), 0) {
		var change MCPChange
		if err == nil {
			change, err = decode[MCPChange](ctx, s, msg)
		}
		switch {
		case err == nil:
			changes[change.Name] = change
		case !errors.Is(err, bus.ErrNotFound):
			return nil, fmt.Errorf("read the added MCP servers: %w", err)
		}
	}
	return changes, nil
}
