package config

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/tools/files"
)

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
