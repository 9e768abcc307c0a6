package config

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/tools/shell"
)

// WarnOfTriggers only warns, since the agent may be another process's.
func (a Assembly) WarnOfTriggers(log *slog.Logger, index *skills.Index) {
	declared := a.Declared()
	for _, kind := range []skills.TriggerType{skills.TriggerEvent, skills.TriggerSchedule} {
		for _, skill := range index.Find(skills.Query{Trigger: kind}) {
			for name, tool := range sorted(a.File.Tools) {
				if kind == skills.TriggerEvent && tool.Subject != "" && bus.Within(tool.Subject, skill.Trigger.Event) {
					log.Warn("a trigger watches a tool's subject, so a call that nobody serves times out and is not tried again", "skill", skill.ID, "tool", name)
				}
			}
			name := cmp.Or(skill.Trigger.Agent, keel.DefaultAgent)
			if !slices.ContainsFunc(declared, func(agent agents.Agent) bool { return agent.Name == name && agent.Permissions.Skills.Allows(skill.ID) }) {
				log.Warn("a trigger's agent is not in this config, or its permissions.skills lacks the skill", "skill", skill.ID, "agent", name)
			}
		}
	}
}

// MissingNames returns warnings and not errors, since a tool may come from a process that is not up yet.
func (a Assembly) MissingNames(specs []events.AgentSpec) (warnings []string) {
	for _, agent := range a.Declared() {
		spec := specs[slices.IndexFunc(specs, func(s events.AgentSpec) bool { return s.Name == agent.Name })]
		// These exist only for some agents, and any config may name them.
		tools := append(slices.Clone(spec.Denied), "view_image", "generate_image", "wait_for_event")
		for _, tool := range spec.Tools {
			tools = append(tools, tool.Name)
		}
		tools = slices.Compact(slices.Sorted(slices.Values(tools)))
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
					warnings = append(warnings, a.at(agent.Name, field, fmt.Errorf("nothing matches %q yet; %s", pattern, text.Hint(pattern, known))).Error())
				}
			}
		}
		for _, fallback := range spec.Models[1:] {
			if fallback.Price == nil && spec.Budget.Dollars > 0 {
				err := fmt.Errorf("%s is never called, since a budget in dollars needs its price; give it one under models", fallback.Name())
				warnings = append(warnings, a.at(agent.Name, "fallback", err).Error())
			}
		}
		warn("permissions.tools", tools, agent.Permissions.Tools.Allow, agent.Permissions.Tools.Deny)
		warn("permissions.subagents", subagents, agent.Permissions.Subagents.Allow, agent.Permissions.Subagents.Deny)
		warn("approve", tools, approved)
		warn("auto_approve", tools, agent.AutoApprove)
	}
	return warnings
}

// SandboxGaps warns of what the sandbox lacks for the agents that run commands.
func SandboxGaps(specs []events.AgentSpec) (warnings []string) {
	for _, spec := range specs {
		if !slices.ContainsFunc(spec.Tools, func(t events.ToolSpec) bool { return t.OnHost && strings.HasPrefix(t.Name, "exec") }) {
			continue
		}
		if err := shell.CheckSandbox(spec.Exec); err != nil {
			warnings = append(warnings, "no full sandbox: "+err.Error())
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(warnings)))
}
