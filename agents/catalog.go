package agents

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/cache"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
)

// DefaultHost is the host of an agent or a process that names none.
const DefaultHost = "local"

// Catalog is the agents of one process, and the models and tools that they are
// made of. It is safe for concurrent use.
type Catalog struct {
	models *providers.Registry
	tools  *tools.Registry

	// replacing keeps a run from seeing half of one config and half of another.
	replacing sync.RWMutex

	mu     sync.RWMutex
	agents map[string]Agent
	// hasPreset says that the agent named explore is [Explore].
	hasPreset bool
	servers   []events.ServerStatus
	// otherWorkers is what the other workers advertise.
	otherWorkers []kv.Advertisement
	// changes counts the changes to agents, servers, otherWorkers and the models.
	changes int
}

// NewCatalog returns a catalog with no agents.
func NewCatalog(models *providers.Registry, tools *tools.Registry) *Catalog {
	return &Catalog{models: models, tools: tools, agents: map[string]Agent{}}
}

// Add checks agents and registers them, in place of any others of their names.
// Each mistake is an [*Error], and then none is added.
func (c *Catalog) Add(added ...Agent) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	all := maps.Clone(c.agents)
	if c.hasPreset {
		delete(all, exploreName)
	}
	for _, a := range added {
		all[a.Name] = a
	}
	var errs []error
	for _, a := range added {
		errs = append(errs, c.check(a, all)...)
	}
	if len(errs) == 0 {
		c.hasPreset = addPreset(all)
		c.agents = all
		c.changes++
	}
	return errors.Join(errs...)
}

// Replace makes the catalog hold the agents, models and tools of another, all at
// once. It keeps the tools that it has from MCP servers.
func (c *Catalog) Replace(other *Catalog) {
	c.replacing.Lock()
	defer c.replacing.Unlock()
	c.models.Replace(other.models)
	for _, tool := range c.tools.All() {
		spec := tool.Spec()
		if _, kept := other.tools.Get(spec.Name); !kept && spec.Server == "" {
			c.tools.Remove(spec.Name)
		}
	}
	for _, tool := range other.tools.All() {
		_ = c.tools.Add(tool) // The other registry checked it.
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.agents, c.hasPreset = other.agents, other.hasPreset
	c.changes++
}

// SetServers records which of this process's MCP servers are up. A model that calls a tool of one that is down is told so.
func (c *Catalog) SetServers(servers []events.ServerStatus) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.servers = servers
	c.changes++
}

func (c *Catalog) setOtherWorkers(ads []kv.Advertisement) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.otherWorkers = ads
	c.changes++
}

// Names returns the agents' names, sorted.
func (c *Catalog) Names() []string {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.Sorted(maps.Keys(c.agents))
}

// Specs returns the agents, sorted by name, as runs would pin them now.
func (c *Catalog) Specs() []events.AgentSpec {
	c.replacing.RLock()
	defer c.replacing.RUnlock()
	var specs []events.AgentSpec
	for _, name := range c.Names() {
		a, _ := c.agent(name)
		spec, _ := c.resolve(a, "") // It was checked when it was added.
		specs = append(specs, spec)
	}
	return specs
}

func (c *Catalog) agent(name string) (Agent, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	a, ok := c.agents[name]
	return a, ok
}

// catalogVersion is the same for as long as the catalog resolves every agent the same.
type catalogVersion struct {
	changes int
	tools   <-chan struct{}
}

func (c *Catalog) version() catalogVersion {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return catalogVersion{c.changes, c.tools.Changed()}
}

// pinStore stores and loads pinned agents. They never change, so they are cached.
type pinStore struct {
	store *kv.Store
	cache *cache.Cache[string, *loop.PinnedAgent]
	// resolved has the hash that each resolution gave.
	resolved *cache.Cache[resolution, string]
}

const (
	pinCacheBytes        = 32 << 20
	resolutionCacheBytes = 1 << 20
)

// resolution is all that decides which agent a new run pins.
type resolution struct {
	catalogVersion
	agent, model, promptModel string
	attended                  bool
}

func newPinStore(store *kv.Store) pinStore {
	return pinStore{store, cache.New[string, *loop.PinnedAgent](pinCacheBytes), cache.New[resolution, string](resolutionCacheBytes)}
}

// resolve pins an agent as the catalog has it now. If that can never succeed, unresolved says
// why, and the run ends with it. err is a failure that is worth a retry.
func (p pinStore) resolve(ctx context.Context, catalog *Catalog, name string, started events.RunStarted) (agent *loop.PinnedAgent, unresolved, err error) {
	key := resolution{catalog.version(), name, chosenModel(started), started.PromptModel, started.Attended}
	if hash, ok := p.resolved.Get(key); ok {
		if agent, ok := p.cache.Get(hash); ok {
			return agent, nil, nil
		}
	}
	spec, unresolved := catalog.Resolve(name, started)
	if unresolved != nil {
		return nil, unresolved, nil
	}
	agent, err = p.save(ctx, spec)
	if bus.Permanent(err) {
		return nil, err, nil
	}
	if err == nil {
		p.resolved.Add(key, agent.Hash)
	}
	return agent, nil, err
}

// save stores an agent, so that a step may name it.
func (p pinStore) save(ctx context.Context, spec events.AgentSpec) (*loop.PinnedAgent, error) {
	hash, err := loop.HashSpec(spec)
	if err != nil {
		return nil, err
	}
	if _, stored := p.cache.Get(hash); !stored {
		spec, err = roundTripJSON(spec)
		if err != nil {
			return nil, err
		}
		if err := p.store.SaveSpec(ctx, hash, spec); err != nil {
			return nil, err
		}
	}
	return p.load(ctx, hash)
}

func (p pinStore) load(ctx context.Context, hash string) (*loop.PinnedAgent, error) {
	if agent, ok := p.cache.Get(hash); ok {
		return agent, nil
	}
	spec, err := p.store.Spec(ctx, hash)
	if err != nil {
		return nil, err
	}
	agent, err := loop.Compile(hash, spec)
	if err != nil {
		return nil, fmt.Errorf("the pinned agent %s is %w: %w", spec.Name, bus.ErrUnreadable, err)
	}
	p.cache.AddSized(hash, agent, sizeOfAgent(agent))
	return agent, nil
}

// sizeOfAgent estimates an agent's memory. A compiled schema or expression is several times its source.
func sizeOfAgent(p *loop.PinnedAgent) int {
	const growth, perTool = 8, 4 << 10
	return cache.SizeOf(&p.AgentSpec) + growth*cache.SizeOf(&p.Tools) + perTool*len(p.Tools)
}

// roundTripJSON returns a spec as a recording will hold it, so that both make the same requests.
func roundTripJSON(spec events.AgentSpec) (decoded events.AgentSpec, err error) {
	encoded, err := text.JSON(spec)
	if err == nil {
		err = json.Unmarshal(encoded, &decoded)
	}
	return decoded, err
}
