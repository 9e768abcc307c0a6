package config

import (
	"errors"
	"os"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/tools/mcp"
	"github.com/keel-agents/keel/tools/shell"
)

// Offline checks some parts as a host would, and returns what it would run. It needs
// no server, store or key, so the catalog's models and tools are not for calling,
// and it lacks the tools that only a running MCP server or another process can name.
func Offline(parts Parts) (_ *agents.Catalog, _ *skills.Registry, err error) {
	a, err := readOffline(parts)
	if err != nil {
		return nil, nil, err
	}
	return a.Resolve()
}

// Today is [Offline] for checking saved runs.
func Today(parts Parts) (today agents.Today, err error) {
	a, err := readOffline(parts)
	if err != nil {
		return today, err
	}
	catalog, skills, err := a.Resolve()
	if err != nil {
		return today, err
	}
	today.Catalog, today.Skills = catalog, skills.Snapshot()
	for _, agent := range a.Declared() {
		if agent.Model == "" {
			today.NoModel = append(today.NoModel, agent.Name)
		}
	}
	return today, nil
}

// readOffline is [Read] that needs no keys.
func readOffline(parts Parts) (_ Assembly, err error) {
	var source []byte
	if parts.Config != "" {
		if source, err = os.ReadFile(parts.Config); err != nil {
			return Assembly{}, err
		}
	}
	return Draft(parts, source)
}

// Draft is [Read] for a config that would hold source, and that needs no keys.
func Draft(parts Parts, source []byte) (a Assembly, err error) {
	a = Assembly{Parts: parts, WithDefault: len(parts.Agents) == 0, offline: true}
	if a.Env, err = LoadEnv(EnvFile(a.Config)); err == nil {
		a.File, err = Inspect(a.Config, source, a.Env)
	}
	return a, err
}

// Resolve makes every check that a host makes of an assembly, and starts nothing.
func (a Assembly) Resolve() (*agents.Catalog, *skills.Registry, error) {
	catalog, err := a.Catalog(BuiltIn(&shell.Shell{}, providers.NewRegistry(), nil))
	if err != nil {
		return nil, nil, err
	}
	registry, err := a.ScanSkills()
	if err != nil {
		return nil, nil, err
	}
	manager := mcp.NewManager(mcp.Options{Env: a.Env})
	defer manager.Close()
	_, hookErr := a.Webhooks()
	if err := errors.Join(a.CheckSkills(registry.Snapshot()), a.CheckServers(manager), hookErr); err != nil {
		return nil, nil, err
	}
	return catalog, registry, nil
}

// ScanSkills returns a new registry of the skills on disk and those from Go.
func (a Assembly) ScanSkills() (*skills.Registry, error) {
	registry := skills.NewRegistry(skills.Options{})
	for _, skill := range a.Skills {
		if err := registry.Add(skill); err != nil {
			return nil, err
		}
	}
	registry.SetPaths(a.SkillPaths())
	return registry, nil
}
