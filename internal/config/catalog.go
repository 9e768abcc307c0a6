package config

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/files"
	"github.com/keel-agents/keel/tools/httptool"
	"github.com/keel-agents/keel/tools/notes"
	"github.com/keel-agents/keel/tools/protect"
	"github.com/keel-agents/keel/tools/service"
	"github.com/keel-agents/keel/tools/shell"
)

// What an entry under tools has unless it says otherwise.
const (
	defaultToolTimeout = 30 * time.Second
	noParameters       = `{"type":"object","properties":{}}`
)

// Catalog builds the providers, models, tools and agents. It reports all the mistakes that it
// finds together, but checks the agents only once the models and tools are right.
func (c Config) Catalog(builtIn []tools.Tool) (*agents.Catalog, error) {
	models, modelErr := c.models()
	toolbox, toolErr := c.tools(builtIn)
	if err := errors.Join(modelErr, toolErr); err != nil {
		return nil, err
	}
	catalog := agents.NewCatalog(models, toolbox)
	return catalog, c.addAgents(catalog)
}

// BuiltIn returns the tools that every process has, for [Config.Catalog].
func BuiltIn(commands *shell.Shell, models *providers.Registry, rule func() protect.Policy, store *kv.Store) []tools.Tool {
	return slices.Concat(files.Tools(rule), commands.Tools(), notes.Tools(store), []tools.Tool{files.GenerateImage(models.GenerateImage, rule)})
}

func (c Config) models() (*providers.Registry, error) {
	registry := providers.NewRegistry()
	var errs []error
	for _, v := range vendors() {
		registry.ExplainAbsent(v.name, v.noKey())
	}
	for _, s := range c.implicitServices() {
		errs = append(errs, registry.AddService(s))
	}
	for name, entry := range sorted(c.File.Providers) {
		s, key, err := c.newService(name, entry)
		if err == nil {
			err = registry.AddService(s)
		}
		errs = append(errs, c.File.At("providers."+name+key, err))
	}
	for _, s := range c.Providers {
		errs = append(errs, registry.AddService(s))
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	for name, model := range sorted(c.File.Models) {
		model.Name = name
		errs = append(errs, c.File.At("models."+name, registry.AddModel(model)))
	}
	for _, model := range c.Models {
		errs = append(errs, (&File{}).At("models."+model.Name, registry.AddModel(model)))
	}
	return registry, errors.Join(errs...)
}

func (c Config) tools(builtIn []tools.Tool) (*tools.Registry, error) {
	registry := &tools.Registry{}
	var errs []error
	for _, tool := range builtIn {
		errs = append(errs, registry.Add(tool))
	}
	for name, entry := range sorted(c.File.Tools) {
		tool, key, err := c.newTool(name, entry)
		if err == nil {
			err = addTool(registry, tool)
		}
		errs = append(errs, c.File.At("tools."+name+key, err))
	}
	for _, tool := range c.Tools {
		errs = append(errs, addTool(registry, tool))
	}
	return registry, errors.Join(errs...)
}

// addTool lets a tool replace another of its name, unless the prompt's sender would run it. The
// model would give that sender what it meant for the other.
func addTool(registry *tools.Registry, tool tools.Tool) error {
	spec := tool.Spec()
	held, taken := registry.Get(spec.Name)
	if spec.Client && (taken && !held.Spec().Client || loop.IsReserved(spec.Name)) {
		return fmt.Errorf("%s is the name of another tool, which a client tool cannot take; rename it", spec.Name)
	}
	return registry.Add(tool)
}

// newTool builds an entry under tools. Beside an error it returns the key at fault.
func (c Config) newTool(name string, entry Tool) (tool tools.Tool, key string, err error) {
	spec := events.ToolSpec{
		Name: name, Description: entry.Description, Parameters: entry.Parameters, Bind: entry.Bind,
		Idempotent: entry.Idempotent, Timeout: entry.Timeout, Async: entry.Async,
	}
	if !entry.Async && !entry.Client { // Theirs is the loop's, and far longer.
		spec.Timeout = cmp.Or(spec.Timeout, defaultToolTimeout)
	}
	if spec.Parameters == nil {
		spec.Parameters = json.RawMessage(noParameters)
	}
	switch {
	case entry.Client && (entry.Subject != "" || entry.HTTP != nil):
		return nil, ".client", errors.New("whoever sent the prompt runs such a tool, so it has no subject or http")
	case entry.Client:
		tool = tools.Client(spec)
	case (entry.Subject == "") == (entry.HTTP == nil):
		return nil, "", errors.New("a tool needs either a subject or http, or else client: true")
	case entry.HTTP != nil:
		key = ".http"
		tool, err = httptool.New(spec, *entry.HTTP)
	default:
		key = ".subject"
		tool, err = service.New(spec, c.Conn, entry.Subject)
	}
	if err == nil {
		key = ""
	}
	return tool, key, err
}

// sorted ranges over a map by key, so that errors come in the same order each time.
func sorted[V any](m map[string]V) iter.Seq2[string, V] {
	return func(yield func(string, V) bool) {
		for _, key := range slices.Sorted(maps.Keys(m)) {
			if !yield(key, m[key]) {
				return
			}
		}
	}
}

func (c Config) addAgents(catalog *agents.Catalog) error {
	all := c.DeclaredAgents()
	var errs []error
	for i := range all {
		errs = append(errs, c.complete(&all[i]))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	addErr := catalog.Add(all...)
	joined, ok := addErr.(interface{ Unwrap() []error })
	if !ok {
		return addErr
	}
	for _, err := range joined.Unwrap() {
		if mistake, ok := errors.AsType[*agents.Error](err); ok {
			err = c.at(mistake.Agent, mistake.Field, mistake.Err)
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// DeclaredAgents returns the agents as they were written, with no defaults filled in: those
// from Go, then those of the file by name, and the default agent if it applies.
func (c Config) DeclaredAgents() []agents.Agent {
	all := slices.Clone(c.Agents)
	for name, agent := range sorted(c.File.Agents) {
		if c.inFile(name) {
			agent.Name = name
			all = append(all, agent)
		}
	}
	if c.WithDefault && len(c.File.Agents) == 0 && !c.fromGo(keel.DefaultAgent) {
		all = append(all, agents.Default(c.Workspace != "" || c.Path != ""))
	}
	return all
}

func (c Config) inFile(agent string) bool {
	_, declared := c.File.Agents[agent]
	return declared && !c.fromGo(agent)
}

func (c Config) fromGo(agent string) bool {
	return slices.ContainsFunc(c.Agents, func(given agents.Agent) bool { return given.Name == agent })
}

// at gives an error the key of an agent's field, and its line if the agent is from the file.
func (c Config) at(agent, field string, err error) error {
	source := &File{}
	if c.inFile(agent) {
		source = c.File
	}
	return source.At(strings.TrimSuffix("agents."+agent+"."+field, "."), err)
}

// complete fills in an agent's model, and makes its paths absolute.
func (c Config) complete(agent *agents.Agent) error {
	if agent.Model == "" && c.inFile(agent.Name) && len(c.File.Providers) > 0 {
		// Its conversations must not go to some vendor whose key happens to be in the environment.
		return c.at(agent.Name, "", errors.New("say which model it uses, as model: provider/id"))
	}
	agent.Model = cmp.Or(agent.Model, defaultModel(c.Env))
	agent.MaxLoadBytes = cmp.Or(agent.MaxLoadBytes, c.File.Skills.MaxLoadBytes)

	agent.FolderPerCaller = agent.FolderPerCaller || agent.Workspace == ""
	fixed, _, templated := strings.Cut(agent.Workspace, "{{")
	switch {
	case templated:
		// Cleaning the whole path would mangle the expressions. The x stands in for them,
		// so that a slash before them is kept.
		agent.Workspace = strings.TrimSuffix(c.fromConfigDir(fixed+"x"), "x") + agent.Workspace[len(fixed):]
	case agent.Workspace == "" && c.Workspace != "":
		agent.Workspace = Absolute(c.Workspace)
	case agent.Workspace != "" || c.Path != "":
		agent.Workspace = c.fromConfigDir(agent.Workspace)
	}
	for _, paths := range []*[]string{&agent.Exec.Read, &agent.Exec.Write} {
		*paths = slices.Clone(*paths)
		for i, path := range *paths {
			(*paths)[i] = c.fromConfigDir(path)
		}
	}
	return c.at(agent.Name, "download", files.CheckDownload(agent.Download))
}
