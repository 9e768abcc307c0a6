package agents

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/schema"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
)

// DefaultHost is the host of an agent or a process that names none.
const DefaultHost = "local"

const (
	defaultMaxSteps      = 100
	defaultMaxToolOutput = 16_000
)

// FieldError is a mistake in one field of an [Agent].
type FieldError struct {
	// Field is the field's path in keel.yaml, from the agent, such as "permissions.tools".
	Field string
	Err   error
}

func (e *FieldError) Error() string { return e.Field + ": " + e.Err.Error() }
func (e *FieldError) Unwrap() error { return e.Err }

// Catalog is the agents of one process, and the models and tools that they are
// made of. It is safe for concurrent use.
type Catalog struct {
	models *providers.Registry
	tools  *tools.Registry

	mu     sync.RWMutex
	agents map[string]Agent
}

// NewCatalog returns a catalog with no agents.
func NewCatalog(models *providers.Registry, tools *tools.Registry) *Catalog {
	return &Catalog{models: models, tools: tools, agents: map[string]Agent{}}
}

// Add checks an agent and registers it, in place of any other of its name.
func (c *Catalog) Add(a Agent) error {
	if err := cmp.Or(bus.CheckAgent(a.Name), c.check(a)); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.agents[a.Name] = a
	return nil
}

func (c *Catalog) check(a Agent) error {
	if err := a.Permissions.Tools.check(); err != nil {
		return &FieldError{"permissions.tools", err}
	}
	if a.OutputSchema != nil {
		if _, err := schema.Compile(a.OutputSchema); err != nil {
			return &FieldError{"output_schema", err}
		}
	}
	if _, err := c.resolve(a, ""); err != nil {
		return err
	}
	// Each by itself, so that the error names the one at fault.
	if err := c.checkSettings(Agent{Model: a.Model, Options: a.Options}); err != nil {
		return &FieldError{"options", err}
	}
	if err := c.checkSettings(a); err != nil {
		return &FieldError{"temperature", err}
	}
	return nil
}

func (c *Catalog) checkSettings(a Agent) error {
	model, err := c.ownModel(a)
	if err != nil {
		return err
	}
	return c.models.Check(model)
}

// Names returns the agents' names, sorted.
func (c *Catalog) Names() []string {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.Sorted(maps.Keys(c.agents))
}

func (c *Catalog) agent(name string) (Agent, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	a, ok := c.agents[name]
	return a, ok
}

// Resolve returns an agent as a run would pin it now. A model that is not empty
// replaces the agent's own, and must be one that the config names.
func (c *Catalog) Resolve(agent, model string) (events.AgentSpec, error) {
	a, ok := c.agent(agent)
	if !ok {
		return events.AgentSpec{}, fmt.Errorf("unknown agent %q; %s", agent, text.Hint(agent, c.Names()))
	}
	if model != "" {
		if named := c.namedModels(); !slices.Contains(named, model) {
			return events.AgentSpec{}, fmt.Errorf("the config does not name the model %q; %s", text.Line(model, 80), text.Hint(model, named))
		}
	}
	return c.resolve(a, model)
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
		System:        slices.DeleteFunc([]string{a.System, a.Persona}, func(s string) bool { return strings.TrimSpace(s) == "" }),
		Models:        models,
		Stream:        a.Stream == nil || *a.Stream,
		OutputSchema:  a.OutputSchema,
		MaxSteps:      cmp.Or(max(a.MaxSteps, 0), defaultMaxSteps),
		MaxToolOutput: cmp.Or(max(a.MaxToolOutput, 0), defaultMaxToolOutput),
		Workspace:     a.Workspace,
		Host:          cmp.Or(a.Host, DefaultHost),
	}
	for _, tool := range c.tools.All() {
		if t := tool.Spec(); a.Permissions.Tools.Allows(t.Name) {
			spec.Tools = append(spec.Tools, t)
		} else {
			spec.Denied = append(spec.Denied, t.Name)
		}
	}
	return spec, nil
}

// modelsOf returns the agent's model, or the chosen one, and then the fallbacks.
func (c *Catalog) modelsOf(a Agent, chosen string) ([]events.ModelSpec, error) {
	first, err := c.ownModel(a)
	if chosen != "" && chosen != a.Model {
		first, err = c.models.Resolve(chosen)
	}
	if err != nil {
		return nil, &FieldError{"model", err}
	}
	models := []events.ModelSpec{first}
	for _, name := range a.Fallback {
		model, err := c.models.Resolve(name)
		if err != nil {
			return nil, &FieldError{"fallback", err}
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
	model.Options = mergePatch(model.Options, a.Options)
	return model, err
}

func named(name string) func(events.ModelSpec) bool {
	return func(m events.ModelSpec) bool { return m.Name() == name }
}
