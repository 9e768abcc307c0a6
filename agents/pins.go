package agents

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/cache"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

const (
	pinCacheBytes        = 32 << 20
	resolutionCacheBytes = 1 << 20
)

// pinned is an agent that runs can obey, with its schemas and expressions compiled.
type pinned struct {
	events.AgentSpec
	hash      string
	workspace *expr.Template
	compiled  map[string]compiledTool
}

type compiledTool struct {
	schema *expr.Schema
	bind   map[string]*expr.Expr
	// when has an entry for each of the tool's approval rules.
	when []*expr.Expr
}

func compile(hash string, spec events.AgentSpec) (*pinned, error) {
	workspace, err := workspaceTemplate(spec.Workspace)
	if err != nil {
		return nil, err
	}
	agent := &pinned{AgentSpec: spec, hash: hash, workspace: workspace, compiled: map[string]compiledTool{}}
	for _, tool := range spec.Tools {
		if agent.compiled[tool.Name], err = compileTool(tool); err != nil {
			return nil, fmt.Errorf("the tool %s: %w", tool.Name, err)
		}
	}
	return agent, nil
}

func compileTool(tool events.ToolSpec) (c compiledTool, err error) {
	c.bind, c.when = map[string]*expr.Expr{}, make([]*expr.Expr, len(tool.Approve))
	for name, source := range tool.Bind {
		if c.bind[name], err = expr.Compile(source, "state", "session"); err != nil {
			return c, err
		}
	}
	for i, rule := range tool.Approve {
		if c.when[i], err = condition(rule); err != nil {
			return c, err
		}
	}
	c.schema, err = expr.CompileSchema(tool.Parameters)
	return c, err
}

// size estimates the agent's memory. A compiled schema or expression is several times its source.
func (p *pinned) size() int {
	const growth, perTool = 8, 4 << 10
	return cache.SizeOf(&p.AgentSpec) + growth*cache.SizeOf(&p.Tools) + perTool*len(p.Tools)
}

func (p *pinned) tool(name string) (events.ToolSpec, bool) {
	i := slices.IndexFunc(p.Tools, func(t events.ToolSpec) bool { return t.Name == name })
	if i < 0 {
		return events.ToolSpec{}, false
	}
	return p.Tools[i], true
}

// pins stores and loads pinned agents. They never change, so they are cached.
type pins struct {
	store *kv.Store
	cache *cache.Cache[string, *pinned]
	// resolved has the hash that each resolution gave.
	resolved *cache.Cache[resolution, string]
}

// resolution is all that decides which agent a new run pins.
type resolution struct {
	edition
	agent, model, promptModel string
}

func newPins(store *kv.Store) pins {
	return pins{store, cache.New[string, *pinned](pinCacheBytes), cache.New[resolution, string](resolutionCacheBytes)}
}

// resolve pins an agent as it is now, or returns the reason that there is none to be had.
func (p pins) resolve(ctx context.Context, catalog *Catalog, name string, started events.RunStarted) (agent *pinned, unresolved, err error) {
	key := resolution{catalog.edition(), name, chosenModel(started), started.PromptModel}
	if hash, ok := p.resolved.Get(key); ok {
		if agent, ok := p.cache.Get(hash); ok {
			return agent, nil, nil
		}
	}
	spec, unresolved := catalog.resolveFor(name, started)
	if unresolved != nil {
		return nil, unresolved, nil
	}
	agent, err = p.save(ctx, spec)
	if bus.Permanent(err) {
		return nil, err, nil
	}
	if err == nil {
		p.resolved.Add(key, agent.hash)
	}
	return agent, nil, err
}

// save stores an agent, so that a step may name it.
func (p pins) save(ctx context.Context, spec events.AgentSpec) (*pinned, error) {
	hash, err := kv.HashSpec(spec)
	if err != nil {
		return nil, err
	}
	if _, stored := p.cache.Get(hash); !stored {
		if spec, err = asJSONGivesIt(spec); err != nil {
			return nil, err
		}
		if err := p.store.SaveSpec(ctx, hash, spec); err != nil {
			return nil, err
		}
	}
	return p.load(ctx, hash)
}

func (p pins) load(ctx context.Context, hash string) (*pinned, error) {
	if agent, ok := p.cache.Get(hash); ok {
		return agent, nil
	}
	spec, err := p.store.Spec(ctx, hash)
	if err != nil {
		return nil, err
	}
	agent, err := compile(hash, spec)
	if err != nil {
		return nil, fmt.Errorf("the pinned agent %s is %w: %w", spec.Name, bus.ErrUnreadable, err)
	}
	p.cache.AddSized(hash, agent, agent.size())
	return agent, nil
}

// asJSONGivesIt returns a spec as a recording will hold it, so that both make the same requests.
func asJSONGivesIt(spec events.AgentSpec) (decoded events.AgentSpec, err error) {
	encoded, err := text.JSON(spec)
	if err == nil {
		err = json.Unmarshal(encoded, &decoded)
	}
	return decoded, err
}
