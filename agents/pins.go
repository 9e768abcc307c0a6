package agents

import (
	"context"
	"fmt"
	"slices"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/schema"
	"github.com/keel-agents/keel/kv"
)

// pinned is an agent that runs can obey, with its tools' schemas compiled.
type pinned struct {
	events.AgentSpec
	hash       string
	validators map[string]*schema.Schema
}

func compile(hash string, spec events.AgentSpec) (*pinned, error) {
	agent := &pinned{AgentSpec: spec, hash: hash, validators: map[string]*schema.Schema{}}
	for _, tool := range spec.Tools {
		validator, err := schema.Compile(tool.Parameters)
		if err != nil {
			return nil, fmt.Errorf("the parameters of the tool %s: %w", tool.Name, err)
		}
		agent.validators[tool.Name] = validator
	}
	return agent, nil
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
	cache *lru.Cache[string, *pinned]
}

// save stores an agent, so that a step may name it.
func (p pins) save(ctx context.Context, spec events.AgentSpec) (*pinned, error) {
	hash, err := kv.HashSpec(spec)
	if err != nil {
		return nil, err
	}
	if !p.cache.Contains(hash) {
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
	if err == nil {
		p.cache.Add(hash, agent)
	}
	return agent, err
}
