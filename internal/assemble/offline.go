package assemble

import (
	"errors"
	"os"

	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/engine"
	"github.com/keel-agents/keel/internal/modelset"
	"github.com/keel-agents/keel/internal/skillset"
	"github.com/keel-agents/keel/internal/tools/mcpclient"
	"github.com/keel-agents/keel/internal/tools/shell"
)

// Offline checks some parts as a host would, and returns what it would run. It needs
// no server, store or key, so the catalog's models and tools are not for calling,
// and it lacks the tools that only a running MCP server or another process can name.
func Offline(parts Parts) (_ *engine.Catalog, _ *skillset.Registry, err error) {
	a, err := readOffline(parts)
	if err != nil {
		return nil, nil, err
	}
	return a.Resolve()
}

// Today is [Offline] for checking saved runs.
func Today(parts Parts) (today engine.Today, err error) {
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
	if a.Env, err = config.LoadEnv(config.EnvFile(a.Config)); err == nil {
		a.File, err = config.Inspect(a.Config, source, a.Env)
	}
	return a, err
}

// Resolve makes every check that a host makes of an assembly, and starts nothing.
func (a Assembly) Resolve() (*engine.Catalog, *skillset.Registry, error) {
	catalog, err := a.Catalog(BuiltIn(&shell.Shell{}, modelset.NewRegistry(), nil))
	if err != nil {
		return nil, nil, err
	}
	registry, err := a.ScanSkills()
	if err != nil {
		return nil, nil, err
	}
	manager := mcpclient.NewManager(mcpclient.Options{Env: a.Env})
	defer manager.Close()
	_, hookErr := a.Webhooks()
	if err := errors.Join(a.CheckSkills(registry.Snapshot()), a.CheckServers(manager), hookErr); err != nil {
		return nil, nil, err
	}
	return catalog, registry, nil
}

// ScanSkills returns a new registry of the skills on disk and those from Go.
func (a Assembly) ScanSkills() (*skillset.Registry, error) {
	registry := skillset.NewRegistry(skillset.Options{})
	for _, skill := range a.Skills {
		if err := registry.Add(skill); err != nil {
			return nil, err
		}
	}
	registry.SetPaths(a.SkillPaths())
	return registry, nil
}
