package host

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools/files"
	"github.com/keel-agents/keel/tools/shell"
)

func (a assembly) addAgents(catalog *agents.Catalog) error {
	all := a.declaredAgents()
	var errs []error
	for i := range all {
		errs = append(errs, a.complete(&all[i]))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	if joined, ok := catalog.Add(all...).(interface{ Unwrap() []error }); ok { //nolint:errorlint // It is the list that is wanted.
		for _, err := range joined.Unwrap() {
			if mistake, ok := errors.AsType[*agents.Error](err); ok {
				err = a.at(mistake.Agent, mistake.Field, mistake.Err)
			}
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

func (a assembly) declaredAgents() []agents.Agent {
	all := slices.Clone(a.opts.Agents)
	for name, agent := range sorted(a.file.Agents) {
		if agent.Name = name; a.inFile(name) {
			all = append(all, agent)
		}
	}
	if len(all) == 0 {
		everything := agents.Rule{Allow: []string{"*"}}
		all = append(all, agents.Agent{
			Name: keel.DefaultAgent, Permissions: agents.Permissions{Tools: everything, Skills: everything, MCPs: everything},
		})
	}
	return all
}

func (a assembly) inFile(agent string) bool {
	_, declared := a.file.Agents[agent]
	return declared && !slices.ContainsFunc(a.opts.Agents, func(given agents.Agent) bool { return given.Name == agent })
}

// at gives an error the place of an agent's field.
func (a assembly) at(agent, field string, err error) error {
	source := &config.File{}
	if a.inFile(agent) {
		source = a.file
	}
	return source.At(strings.TrimSuffix("agents."+agent+"."+field, "."), err)
}

// complete fills in an agent's model, and makes its paths absolute.
func (a assembly) complete(agent *agents.Agent) error {
	if agent.Model == "" && a.inFile(agent.Name) && len(a.file.Providers) > 0 {
		// Its talk must not go to some vendor whose key happens to be in the environment.
		return a.at(agent.Name, "", errors.New("say which model it uses, as model: provider/id"))
	}
	agent.Model = cmp.Or(agent.Model, defaultModel(a.env))

	switch fixed, _, templated := strings.Cut(agent.Workspace, "{{"); {
	case templated:
		// Cleaning the whole would mangle the expressions.
		agent.Workspace = strings.TrimSuffix(a.fromConfigDir(fixed+"x"), "x") + agent.Workspace[len(fixed):]
	case agent.Workspace == "" && a.opts.Workspace != "":
		agent.Workspace = absolute(a.opts.Workspace)
	case agent.Workspace != "" || a.opts.Config != "":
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

// warnOfMissingNames only warns, since a tool may come from a process that is not up yet.
func (a assembly) warnOfMissingNames(specs []events.AgentSpec) {
	for _, agent := range a.declaredAgents() {
		spec := specs[slices.IndexFunc(specs, func(s events.AgentSpec) bool { return s.Name == agent.Name })]
		// These exist only for some agents, and any config may name them.
		tools := append(slices.Clone(spec.Denied), "view_image", "generate_image")
		for _, tool := range spec.Tools {
			tools = append(tools, tool.Name)
		}
		var approved, subagents []string
		for _, rule := range agent.Approve {
			approved = append(approved, rule.Tool)
		}
		for _, other := range specs {
			subagents = append(subagents, other.Name)
		}
		warn := func(field string, known []string, patterns ...[]string) {
			for _, pattern := range slices.Concat(patterns...) {
				if !slices.ContainsFunc(known, agents.Rule{Allow: []string{pattern}}.Allows) {
					a.opts.Logger.Warn(a.at(agent.Name, field, fmt.Errorf("nothing matches %q yet; %s", pattern, text.Hint(pattern, known))).Error())
				}
			}
		}
		warn("permissions.tools", tools, agent.Permissions.Tools.Allow, agent.Permissions.Tools.Deny)
		warn("permissions.subagents", subagents, agent.Permissions.Subagents.Allow, agent.Permissions.Subagents.Deny)
		warn("approve", tools, approved)
		warn("auto_approve", tools, agent.AutoApprove)
	}
}

// warnOfNoSandbox speaks only if some agent would run commands in one.
func (a assembly) warnOfNoSandbox(specs []events.AgentSpec) {
	runsCommands := func(spec events.AgentSpec) bool {
		return (spec.Exec.Sandbox == nil || *spec.Exec.Sandbox) &&
			slices.ContainsFunc(spec.Tools, func(t events.ToolSpec) bool { return t.OnHost && strings.HasPrefix(t.Name, "exec") })
	}
	if a.opts.has(RoleTools) && slices.ContainsFunc(specs, runsCommands) {
		if err := shell.Sandbox(); err != nil {
			a.opts.Logger.Warn("commands run without a full sandbox", "why", err)
		}
	}
}
