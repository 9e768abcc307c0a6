// Package config turns keel.yaml, .env and what a Go program adds into the agents, models,
// tools and skills that a host runs. It also edits keel.yaml in place, for kctl.
//
// Begin with [Load], which reads [Sources] into a [Config], and [Config.Catalog], which
// builds from that. Errors about the file give its name, the line and the key.
//
//   - file.go has the keys of keel.yaml, decode.go reads them, and env.go reads .env.
//   - catalog.go and vendors.go build the providers, models, tools and agents.
//   - auth.go has the identity provider, and notify.go the endpoints of deliveries.
//   - check.go has the remaining checks, and the warnings.
//   - edit.go changes agents in the file, by way of yamledit.go.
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

// Sources is where a configuration comes from: a file, and what a Go program adds to it.
// Every field is optional, and means what it does in the host's options.
type Sources struct {
	// Path is that of keel.yaml, or "" for none.
	Path      string
	Workspace string
	Providers []providers.Service
	Models    []providers.Model
	Tools     []tools.Tool
	MCP       map[string]mcp.Config
	Agents    []agents.Agent
	Skills    []skills.Skill
}

// Config is [Sources] with their files read. Where names clash, what Go adds replaces
// what the file has, and that replaces what is built in.
type Config struct {
	Sources
	// File and Env are keel.yaml and .env as they were read. File is empty if there is no Path.
	File *File
	Env  Env
	// Conn is what service tools call through, and HTTP what providers do. A host sets
	// them before it calls [Config.Catalog].
	Conn *nats.Conn
	HTTP *http.Client
	// SDKs is set by a host too. Without it, the models of those vendors can be checked but not called.
	SDKs SDKs
	// WithDefault gives a file that has no agents the default one. It is decided
	// at the start, so that removing an agent never adds one that may use everything.
	WithDefault bool

	// offline lets every vendor be named, whether its key is set or not.
	offline bool
}

// Load reads keel.yaml and the .env beside it. It fails for a file that cannot be read, and
// reports its unknown keys, malformed values and unset variables together. Whether the
// names in it refer to anything is for [Config.Catalog] and [Config.Resolve] to say.
func Load(sources Sources) (Config, error) {
	return Config{Sources: sources, WithDefault: len(sources.Agents) == 0}.Reload()
}

// Reload returns a copy of c with the files as they are now. It fails as [Load] does.
func (c Config) Reload() (_ Config, err error) {
	c.File = &File{}
	c.Env, err = LoadEnv(EnvFile(c.Path))
	if err != nil || c.Path == "" {
		return c, err
	}
	c.File, err = readFile(c.Path, c.Env)
	return c, err
}

// LoadDraft is [Load] as if the file held draft. The result is only for checking, so the
// variables that hold keys and addresses may be unset.
func LoadDraft(sources Sources, draft []byte) (c Config, err error) {
	c = Config{Sources: sources, WithDefault: len(sources.Agents) == 0, offline: true}
	c.Env, err = LoadEnv(EnvFile(c.Path))
	if err != nil {
		return c, err
	}
	c.File, err = parseOffline(c.Path, draft, c.Env)
	return c, err
}

// loadOffline is [LoadDraft] for the file as it is saved.
func loadOffline(sources Sources) (Config, error) {
	if sources.Path == "" {
		return LoadDraft(sources, nil)
	}
	saved, err := os.ReadFile(sources.Path)
	if err != nil {
		return Config{}, err
	}
	return LoadDraft(sources, saved)
}

// Check loads and resolves sources with no server, store or key. It returns what a host would
// run, or why a host would refuse to. The catalog's models and tools are not for calling,
// and it lacks the tools that only a running MCP server or another process can name.
func Check(sources Sources) (*agents.Catalog, *skills.Registry, error) {
	c, err := loadOffline(sources)
	if err != nil {
		return nil, nil, err
	}
	return c.Resolve()
}

// LoadCandidate is [Check] in the form that recorded runs are compared with.
func LoadCandidate(sources Sources) (*agents.Candidate, error) {
	c, err := loadOffline(sources)
	if err != nil {
		return nil, err
	}
	catalog, registry, err := c.Resolve()
	if err != nil {
		return nil, err
	}
	var noModel []string
	for _, agent := range c.DeclaredAgents() {
		if agent.Model == "" {
			noModel = append(noModel, agent.Name)
		}
	}
	return agents.NewCandidate(catalog, registry.Snapshot(), noModel), nil
}

// LoadModels returns only the models of a config, ready to be called. It needs the variables
// of the providers, and not those of tools or servers.
func LoadModels(sources Sources, sdks SDKs) (_ *providers.Registry, err error) {
	c := Config{Sources: sources, SDKs: sdks, File: &File{}}
	c.Env, err = LoadEnv(EnvFile(c.Path))
	if err != nil {
		return nil, err
	}
	if c.Path != "" {
		saved, err := os.ReadFile(c.Path)
		if err != nil {
			return nil, err
		}
		c.File, err = (&decoder{env: c.Env, offline: true, callsModels: true}).load(c.Path, saved)
		if err != nil {
			return nil, err
		}
	}
	return c.models()
}

// Resolve makes every check that a host would, and returns the catalog and the skills. It starts nothing.
func (c Config) Resolve() (*agents.Catalog, *skills.Registry, error) {
	catalog, err := c.Catalog(BuiltIn(&shell.Shell{}, providers.NewRegistry(), nil, nil))
	if err != nil {
		return nil, nil, err
	}
	registry, err := c.ScanSkills()
	if err != nil {
		return nil, nil, err
	}
	manager := mcp.NewManager(mcp.Options{Env: c.Env})
	defer manager.Close()
	_, issuerErr := c.Issuer()
	_, notifyErr := c.Endpoints()
	if err := errors.Join(c.CheckSkills(registry.Snapshot()), c.CheckServers(manager), c.CheckWebhooks(), notifyErr, issuerErr); err != nil {
		return nil, nil, err
	}
	return catalog, registry, nil
}

// SkillPaths returns the absolute folders to search for skills. By default that is skills,
// beside the file or, if there is no file, in the workspace.
func (c Config) SkillPaths() []string {
	var paths []string
	for _, path := range c.File.Skills.Paths {
		paths = append(paths, c.fromConfigDir(path))
	}
	switch {
	case c.File.Skills.Paths != nil:
	case c.Path != "":
		paths = append(paths, c.fromConfigDir("skills"))
	case c.Workspace != "":
		paths = append(paths, filepath.Join(Absolute(c.Workspace), "skills"))
	}
	return paths
}

// Servers returns the MCP servers by name.
func (c Config) Servers() map[string]mcp.Config {
	wanted := map[string]mcp.Config{}
	for name, entry := range c.File.MCP {
		wanted[name] = entry.Config()
	}
	maps.Copy(wanted, c.MCP)
	return wanted
}

// ScanSkills returns a new registry of the skills on disk and those from Go.
func (c Config) ScanSkills() (*skills.Registry, error) {
	registry := skills.NewRegistry(skills.RegistryOptions{})
	for _, skill := range c.Skills {
		if err := registry.Add(skill); err != nil {
			return nil, err
		}
	}
	registry.SetPaths(c.SkillPaths())
	return registry, nil
}

// Absolute is [filepath.Abs], but returns the path as it is if the current folder is gone.
func Absolute(path string) string {
	abs, _ := filepath.Abs(path)
	return cmp.Or(abs, path)
}

// fromConfigDir makes a path in the file absolute: ~/ is the home folder, and any other
// relative path starts at the file's folder.
func (c Config) fromConfigDir(path string) string {
	if rest, inHome := strings.CutPrefix(path, "~/"); inHome && c.Env["HOME"] != "" {
		return filepath.Join(c.Env["HOME"], rest)
	}
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(Absolute(filepath.Dir(c.Path)), path)
}
