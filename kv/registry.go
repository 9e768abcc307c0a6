package kv

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// AdvertiseEvery is how often a worker must repeat its advertisement, which expires after three
// such intervals.
const AdvertiseEvery = 5 * time.Second

// advertised is where the server tells of each advertisement, once it is stored.
const advertised = "keel.registry.>"

// Advertisement says what one worker can run.
type Advertisement struct {
	Worker    string                `json:"worker"`
	Host      string                `json:"host"`
	Agents    []AdvertisedAgent     `json:"agents"`
	Providers []string              `json:"providers"`
	Tools     []events.ToolSpec     `json:"tools"`
	Servers   []events.ServerStatus `json:"servers"`
	// Models is the names that a prompt may choose from.
	Models []string `json:"models,omitempty"`
	// Reserved is the subjects and patterns of its tools and triggers, which no answer may go to.
	Reserved []string `json:"reserved,omitempty"`
	// AnswerHook and CheckHook say that it has a hook which answers prompts, or checks answers.
	AnswerHook bool `json:"answer_hook,omitempty"`
	CheckHook  bool `json:"check_hook,omitempty"`
}

// Runs reports whether the worker runs an agent.
func (ad Advertisement) Runs(agent string) bool {
	return slices.ContainsFunc(ad.Agents, func(a AdvertisedAgent) bool { return a.Name == agent })
}

// AdvertisedAgent is an agent, and the names of the tools that it may use.
type AdvertisedAgent struct {
	Name        string   `json:"name"`
	Description string   `json:"description,omitempty"`
	Model       string   `json:"model,omitempty"`
	Tools       []string `json:"tools"`
	MaxRunning  int      `json:"max_running"`
}

// Advertise stores a worker's advertisement in place of its last, for 15 seconds.
func (s *Store) Advertise(ctx context.Context, ad Advertisement) error {
	return put(ctx, s, key{bucket: registry, name: naming.Escape(ad.Worker)}, ad)
}

// OnAdvertisement calls f whenever one has been stored. The caller ends the subscription.
func (s *Store) OnAdvertisement(f func()) (*nats.Subscription, error) {
	return s.bus.JetStream().Conn().Subscribe(advertised, func(*nats.Msg) { f() })
}

// Advertisements returns those that have not expired.
func (s *Store) Advertisements(ctx context.Context) ([]Advertisement, error) {
	return loadAll[Advertisement](ctx, s, key{bucket: registry, name: "*"})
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

// Spec returns the agent with a hash. A run refers to it, so a missing one is [bus.ErrUnreadable].
func (s *Store) Spec(ctx context.Context, hash string) (events.AgentSpec, error) {
	spec, _, err := load[events.AgentSpec](ctx, s, key{bucket: specs, name: hash})
	if err != nil {
		return spec, fmt.Errorf("the pinned agent %s: %w", hash, needed(err))
	}
	return spec, nil
}

// MCPChange is the last request to add or remove the MCP server of a name.
type MCPChange struct {
	Name string `json:"name"`
	// Entry is the request's JSON, with its variables not filled in. It is empty for a removal.
	Entry []byte `json:"entry,omitempty"`
	// Overrides is a hash of the config's entry of that name at the time, or "" if it had none.
	Overrides string `json:"overrides,omitempty"`
}

func mcpKey(name string) key { return key{bucket: mcpChanges, name: naming.Escape(name)} }

// ProvisionMCP creates the bucket of changes to MCP servers, if it is missing.
func (s *Store) ProvisionMCP(ctx context.Context, replicas int) error {
	return s.ensureBucket(ctx, jetstream.KeyValueConfig{
		Bucket: string(mcpChanges), Description: "The MCP servers that requests have added or removed", Replicas: replicas,
	})
}

// SaveMCPChange stores a change in place of any other to its server.
func (s *Store) SaveMCPChange(ctx context.Context, change MCPChange) error {
	return put(ctx, s, mcpKey(change.Name), change)
}

// RemoveMCPChange removes the change to a server, so that the config decides about it again.
func (s *Store) RemoveMCPChange(ctx context.Context, name string) error {
	last, err := s.bus.Streams.Last(ctx, mcpChanges.stream(), mcpKey(name).subject())
	if errors.Is(err, bus.ErrNotFound) || errors.Is(err, bus.ErrNoStreams) {
		return nil
	}
	if err != nil {
		return err
	}
	return s.bus.Streams.PurgeKey(ctx, mcpChanges.stream(), last)
}

// MCPChanges returns the changes by their servers' names.
func (s *Store) MCPChanges(ctx context.Context) (map[string]MCPChange, error) {
	all, err := loadAll[MCPChange](ctx, s, key{bucket: mcpChanges, name: "*"})
	if err != nil {
		return nil, fmt.Errorf("read the added MCP servers: %w", err)
	}
	byName := map[string]MCPChange{}
	for _, change := range all {
		byName[change.Name] = change
	}
	return byName, nil
}
