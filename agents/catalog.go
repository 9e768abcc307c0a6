package agents

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
)

// DefaultHost is the host of an agent or a process that names none.
const DefaultHost = "local"

const (
	defaultMaxSteps      = 100
	defaultMaxLoadBytes  = 24_000
	defaultMaxToolOutput = 16_000
)

// Catalog is the agents of one process, and the models and tools that they are
// made of. It is safe for concurrent use.
type Catalog struct {
	models *providers.Registry
	tools  *tools.Registry

	// replacing keeps a run from seeing half of one config and half of another.
	replacing sync.RWMutex

	mu      sync.RWMutex
	agents  map[string]Agent
	servers []events.ServerStatus
	// peers is what the other workers advertise.
	peers []kv.Advertisement
	// changes counts the changes to those three, and to the models.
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
	for _, a := range added {
		all[a.Name] = a
	}
	var errs []error
	for _, a := range added {
		errs = append(errs, c.check(a, all)...)
	}
	if len(errs) == 0 {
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
	c.agents = other.agents
	c.changes++
}

// SetServers says how this process's MCP servers stand.
func (c *Catalog) SetServers(servers []events.ServerStatus) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.servers = servers
	c.changes++
}

// edition is the same for as long as the catalog resolves every agent the same.
type edition struct {
	changes int
	tools   <-chan struct{}
}

func (c *Catalog) edition() edition {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return edition{c.changes, c.tools.Changed()}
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

// resolveFor returns an agent as a run would pin it now. A prompt may choose
// among the models that the config names, and a fork among all.
func (c *Catalog) resolveFor(agent string, started events.RunStarted) (events.AgentSpec, error) {
	c.replacing.RLock()
	defer c.replacing.RUnlock()
	a, ok := c.agent(agent)
	if !ok {
		return events.AgentSpec{}, fmt.Errorf("unknown agent %q; %s", agent, text.Hint(agent, c.Names()))
	}
	model := chosenModel(started)
	if model != "" && model == started.PromptModel {
		if named := c.namedModels(); !slices.Contains(named, model) {
			return events.AgentSpec{}, fmt.Errorf("the config does not name the model %q; %s", text.Line(model, 80), text.Hint(model, named))
		}
	}
	return c.resolve(a, model)
}

// chosenModel returns "" if the run is to have its agent's own.
func chosenModel(started events.RunStarted) string {
	return cmp.Or(cmp.Or(started.Origin, &events.Origin{}).Model, started.PromptModel)
}

func (c *Catalog) namedModels() []string {
	var names []string
	for _, m := range c.models.Models() {
		names = append(names, m.Name, m.Provider+"/"+m.ID)
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, a := range c.agents {
		names = append(append(names, a.Model), a.Fallback...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (c *Catalog) resolve(a Agent, model string) (events.AgentSpec, error) {
	models, err := c.modelsOf(a, model)
	if err != nil {
		return events.AgentSpec{}, err
	}
	spec := events.AgentSpec{
		Name:          a.Name,
		System:        a.System,
		Persona:       a.Persona,
		Models:        models,
		Stream:        a.Stream == nil || *a.Stream,
		OutputSchema:  a.OutputSchema,
		MaxSteps:      cmp.Or(max(a.MaxSteps, 0), defaultMaxSteps),
		MaxToolOutput: cmp.Or(max(a.MaxToolOutput, 0), defaultMaxToolOutput),
		MaxRunning:    max(a.MaxRunning, 0),
		WaitOn:        a.WaitOn,
		MaxLoadBytes:  cmp.Or(max(a.MaxLoadBytes, 0), defaultMaxLoadBytes),
		Budget:        a.Budget,
		Memory:        withDefaults(a.Memory),
		Workspace:     a.Workspace,
		Host:          hostOf(a),
		Exec:          a.Exec,
		Download:      a.Download,
	}
	if a.ImageModel != "" {
		image, err := c.models.Resolve(a.ImageModel)
		if err != nil {
			return spec, err
		}
		spec.ImageModel = &image
	}
	c.equip(&spec, a)
	return spec, nil
}

func hostOf(a Agent) string { return cmp.Or(a.Host, DefaultHost) }

// modelsOf returns the agent's model, or the chosen one, and then the fallbacks.
func (c *Catalog) modelsOf(a Agent, chosen string) ([]events.ModelSpec, error) {
	first, err := c.ownModel(a)
	if chosen != "" && chosen != a.Model {
		first, err = c.models.Resolve(chosen)
	}
	if err != nil {
		return nil, err
	}
	models := []events.ModelSpec{first}
	for _, name := range a.Fallback {
		model, err := c.models.Resolve(name)
		if err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(models, named(model.Name())) {
			models = append(models, model)
		}
	}
	return models, nil
}

// ownModel is the agent's model, with the agent's settings over the model's.
func (c *Catalog) ownModel(a Agent) (events.ModelSpec, error) {
	model, err := c.models.Resolve(a.Model)
	model.Temperature = cmp.Or(a.Temperature, model.Temperature)
	model.Options = text.ApplyPatch(model.Options, a.Options)
	return model, err
}

func named(name string) func(events.ModelSpec) bool {
	return func(m events.ModelSpec) bool { return m.Name() == name }
}
