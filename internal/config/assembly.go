package config

import (
	"cmp"
	"errors"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/mcp"
	"github.com/keel-agents/keel/tools/shell"
)

// Parts is a config's path, which may be "", and what a Go program adds. Each
// field means what it does in the host's options.
type Parts struct {
	Config    string
	Workspace string
	Providers []providers.Service
	Models    []providers.Model
	Tools     []tools.Tool
	MCP       map[string]mcp.Config
	Agents    []agents.Agent
	Skills    []skills.Skill
}

// Assembly is what is built in, then the config, then the parts, each replacing
// any of the same name before it.
type Assembly struct {
	Parts
	// File and Env are keel.yaml and .env as they were read.
	File *File
	Env  Env
	// Conn is what service tools call through, and HTTP what providers do.
	Conn *nats.Conn
	HTTP *http.Client
	// WithDefault gives a config that has no agents the default one. It is settled
	// at the start, so that removing an agent never brings one that may use everything.
	WithDefault bool

	offline bool
}

// Read reads the config of some parts, and its .env file.
func Read(parts Parts) (Assembly, error) {
	return Assembly{Parts: parts, WithDefault: len(parts.Agents) == 0}.Reread()
}

// Reread returns the assembly with its files as they are now.
func (a Assembly) Reread() (_ Assembly, err error) {
	a.File = &File{}
	if a.Env, err = LoadEnv(EnvFile(a.Config)); err == nil && a.Config != "" {
		a.File, err = Load(a.Config, a.Env)
	}
	return a, err
}

// SkillPaths returns the folders to search for skills.
func (a Assembly) SkillPaths() []string {
	var paths []string
	for _, path := range a.File.Skills.Paths {
		paths = append(paths, a.fromConfigDir(path))
	}
	switch {
	case a.File.Skills.Paths != nil:
	case a.Config != "":
		paths = append(paths, a.fromConfigDir("skills"))
	case a.Workspace != "":
		paths = append(paths, filepath.Join(Absolute(a.Workspace), "skills"))
	}
	return paths
}

// Servers returns the MCP servers by name.
func (a Assembly) Servers() map[string]mcp.Config {
	wanted := map[string]mcp.Config{}
	for name, entry := range a.File.MCP {
		wanted[name] = entry.Config()
	}
	maps.Copy(wanted, a.MCP)
	return wanted
}

// CheckServers says why a manager would refuse any of the MCP servers.
func (a Assembly) CheckServers(manager *mcp.Manager) error {
	var errs []error
	for name, entry := range sorted(a.Servers()) {
		errs = append(errs, a.File.At("mcp."+name, manager.Check(name, entry)))
	}
	return errors.Join(errs...)
}

// Absolute leaves a path as it is if the current folder is gone.
func Absolute(path string) string {
	abs, _ := filepath.Abs(path)
	return cmp.Or(abs, path)
}

// fromConfigDir resolves a path as the config means it.
func (a Assembly) fromConfigDir(path string) string {
	if rest, inHome := strings.CutPrefix(path, "~/"); inHome && a.Env["HOME"] != "" {
		return filepath.Join(a.Env["HOME"], rest)
	}
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(Absolute(filepath.Dir(a.Config)), path)
}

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
	if err := errors.Join(a.CheckSkills(registry.Snapshot()), a.CheckServers(manager), a.CheckWebhooks()); err != nil {
		return nil, nil, err
	}
	return catalog, registry, nil
}

// ScanSkills returns a new registry of the skills on disk and those from Go.
func (a Assembly) ScanSkills() (*skills.Registry, error) {
	registry := skills.NewRegistry(skills.RegistryOptions{})
	for _, skill := range a.Skills {
		if err := registry.Add(skill); err != nil {
			return nil, err
		}
	}
	registry.SetPaths(a.SkillPaths())
	return registry, nil
}
