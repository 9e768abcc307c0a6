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
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/protect"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/files"
	"github.com/keel-agents/keel/tools/httptool"
	"github.com/keel-agents/keel/tools/service"
	"github.com/keel-agents/keel/tools/shell"
)

// What an entry under tools has unless it says otherwise.
const (
	defaultToolTimeout = 30 * time.Second
	noParameters       = `{"type":"object","properties":{}}`
)

// Catalog checks the providers, models, tools and agents whole, and returns them.
func (a Assembly) Catalog(builtIn []tools.Tool) (*agents.Catalog, error) {
	models, modelErr := a.models()
	toolbox, toolErr := a.tools(builtIn)
	if err := errors.Join(modelErr, toolErr); err != nil {
		return nil, err
	}
	catalog := agents.NewCatalog(models, toolbox)
	return catalog, a.addAgents(catalog)
}

// BuiltIn returns the tools that every process has.
func BuiltIn(commands *shell.Shell, models *providers.Registry, rule func() protect.Policy) []tools.Tool {
	return slices.Concat(files.Tools(rule), commands.Tools(), []tools.Tool{files.GenerateImage(models.GenerateImage, rule)})
}

func (a Assembly) models() (*providers.Registry, error) {
	registry := providers.NewRegistry()
	var errs []error
	for _, v := range vendors() {
		registry.ExplainAbsent(v.name, v.noKey())
	}
	for _, s := range a.implicitServices() {
		errs = append(errs, registry.AddService(s))
	}
	for name, entry := range sorted(a.File.Providers) {
		s, key, err := a.newService(name, entry)
		if err == nil {
			err = registry.AddService(s)
		}
		errs = append(errs, a.File.At("providers."+name+key, err))
	}
	for _, s := range a.Providers {
		errs = append(errs, registry.AddService(s))
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	for name, model := range sorted(a.File.Models) {
		model.Name = name
		errs = append(errs, a.File.At("models."+name, registry.AddModel(model)))
	}
	for _, model := range a.Models {
		errs = append(errs, (&File{}).At("models."+model.Name, registry.AddModel(model)))
	}
	return registry, errors.Join(errs...)
}

func (a Assembly) tools(builtIn []tools.Tool) (*tools.Registry, error) {
	registry := &tools.Registry{}
	var errs []error
	for _, tool := range builtIn {
		errs = append(errs, registry.Add(tool))
	}
	for name, entry := range sorted(a.File.Tools) {
		tool, key, err := a.newTool(name, entry)
		if err == nil {
			err = registry.Add(tool)
		}
		errs = append(errs, a.File.At("tools."+name+key, err))
	}
	for _, tool := range a.Tools {
		errs = append(errs, registry.Add(tool))
	}
	return registry, errors.Join(errs...)
}

// newTool builds an entry under tools. Beside an error it returns the key at fault.
func (a Assembly) newTool(name string, entry Tool) (tool tools.Tool, key string, err error) {
	spec := events.ToolSpec{
		Name: name, Description: entry.Description, Parameters: entry.Parameters, Bind: entry.Bind,
		Idempotent: entry.Idempotent, Timeout: cmp.Or(entry.Timeout, defaultToolTimeout),
	}
	if spec.Parameters == nil {
		spec.Parameters = json.RawMessage(noParameters)
	}
	switch {
	case (entry.Subject == "") == (entry.HTTP == nil):
		return nil, "", errors.New("a tool needs either a subject or http")
	case entry.HTTP != nil:
		key = ".http"
		tool, err = httptool.New(spec, *entry.HTTP)
	default:
		key = ".subject"
		tool, err = service.New(spec, a.Conn, entry.Subject)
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

func (a Assembly) addAgents(catalog *agents.Catalog) error {
	all := a.Declared()
	var errs []error
	for i := range all {
		errs = append(errs, a.complete(&all[i]))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	if joined, ok := catalog.Add(all...).(interface{ Unwrap() []error }); ok {
		for _, err := range joined.Unwrap() {
			if mistake, ok := errors.AsType[*agents.Error](err); ok {
				err = a.at(mistake.Agent, mistake.Field, mistake.Err)
			}
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// Declared returns the agents as they were written, those from Go first.
func (a Assembly) Declared() []agents.Agent {
	all := slices.Clone(a.Agents)
	for name, agent := range sorted(a.File.Agents) {
		if agent.Name = name; a.inFile(name) {
			all = append(all, agent)
		}
	}
	if a.WithDefault && len(a.File.Agents) == 0 && !a.fromGo(keel.DefaultAgent) {
		everything := agents.Rule{Allow: []string{"*"}}
		all = append(all, agents.Agent{
			Name: keel.DefaultAgent, Permissions: agents.Permissions{Tools: everything, Skills: everything, MCPs: everything},
		})
	}
	return all
}

func (a Assembly) inFile(agent string) bool {
	_, declared := a.File.Agents[agent]
	return declared && !a.fromGo(agent)
}

func (a Assembly) fromGo(agent string) bool {
	return slices.ContainsFunc(a.Agents, func(given agents.Agent) bool { return given.Name == agent })
}

// at gives an error the place of an agent's field.
func (a Assembly) at(agent, field string, err error) error {
	source := &File{}
	if a.inFile(agent) {
		source = a.File
	}
	return source.At(strings.TrimSuffix("agents."+agent+"."+field, "."), err)
}

// complete fills in an agent's model, and makes its paths absolute.
func (a Assembly) complete(agent *agents.Agent) error {
	if agent.Model == "" && a.inFile(agent.Name) && len(a.File.Providers) > 0 {
		// Its talk must not go to some vendor whose key happens to be in the environment.
		return a.at(agent.Name, "", errors.New("say which model it uses, as model: provider/id"))
	}
	agent.Model = cmp.Or(agent.Model, defaultModel(a.Env))
	agent.MaxLoadBytes = cmp.Or(agent.MaxLoadBytes, a.File.Skills.MaxLoadBytes)

	switch fixed, _, templated := strings.Cut(agent.Workspace, "{{"); {
	case templated:
		// Cleaning the whole would mangle the expressions.
		agent.Workspace = strings.TrimSuffix(a.fromConfigDir(fixed+"x"), "x") + agent.Workspace[len(fixed):]
	case agent.Workspace == "" && a.Workspace != "":
		agent.Workspace = Absolute(a.Workspace)
	case agent.Workspace != "" || a.Config != "":
		agent.Workspace = a.fromConfigDir(agent.Workspace)
	}
	for _, paths := range []*[]string{&agent.Exec.Read, &agent.Exec.Write} {
		*paths = slices.Clone(*paths)
		for i, path := range *paths {
			(*paths)[i] = a.fromConfigDir(path)
		}
	}
	return a.at(agent.Name, "download", files.CheckDownload(agent.Download))
}

// CheckSkills fails for a skill that an agent names outright, and that is missing or was left out.
func (a Assembly) CheckSkills(index *skills.Index) error {
	var errs []error
	for _, agent := range a.Declared() {
		for _, id := range agent.Permissions.Skills.Allow {
			if _, ok := index.Get(id); ok || strings.ContainsAny(id, "*?[") {
				continue
			}
			err := fmt.Errorf("there is no skill %q under skills.paths; %s", id, text.Hint(id, index.IDs()[:min(len(index.IDs()), 50)]))
			for _, problem := range index.Problems() {
				if problem.ID == id {
					err = fmt.Errorf("the skill %s cannot be used: %w", id, problem)
				}
			}
			errs = append(errs, a.at(agent.Name, "permissions.skills", err))
		}
	}
	return errors.Join(errs...)
}
