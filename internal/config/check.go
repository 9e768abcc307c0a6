package config

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	standard "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/tools/mcp"
	"github.com/keel-agents/keel/tools/shell"
)

// CheckSkills fails for each skill that an agent allows by its exact id, and that is missing or invalid.
func (c Config) CheckSkills(index *skills.Index) error {
	var errs []error
	for _, agent := range c.DeclaredAgents() {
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
			errs = append(errs, c.at(agent.Name, "permissions.skills", err))
		}
	}
	return errors.Join(errs...)
}

// CheckServers fails for each MCP server that the manager would refuse. It starts none.
func (c Config) CheckServers(manager *mcp.Manager) error {
	var errs []error
	for name, entry := range sorted(c.Servers()) {
		errs = append(errs, c.File.At("mcp."+name, manager.Check(name, entry)))
	}
	return errors.Join(errs...)
}

// The schemes by which a webhook's deliveries are signed.
const (
	SchemeBearer   = "bearer"
	SchemeGitHub   = "github"
	SchemeHMAC     = "hmac"
	SchemeSlack    = "slack"
	SchemeStandard = "standard"
	SchemeStripe   = "stripe"
)

// CheckWebhooks reports each entry under webhooks that cannot be served, with its position in the file.
func (c Config) CheckWebhooks() error {
	var errs []error
	for name, entry := range sorted(c.File.Webhooks) {
		key, err := entry.check(name)
		errs = append(errs, c.File.At("webhooks."+name+key, err))
	}
	return errors.Join(errs...)
}

// check returns the entry's first fault, and the key that has it.
func (w Webhook) check(name string) (key string, err error) {
	if name == "" || naming.Escape(name) != name {
		return "", errors.New("a webhook's name is in its URL, so it must be letters, digits, _ or -")
	}
	if err := cmp.Or(bus.CheckLookalike(w.Subject), CheckInboundSubject(w.Subject)); err != nil {
		return ".subject", err
	}
	if strings.TrimSpace(w.Secret) == "" {
		return ".secret", errors.New(`the secret is empty, so anyone could sign; write secret: "${HOOK_SECRET}", and set that variable`)
	}
	if w.Once && w.Scheme != SchemeHMAC {
		return ".once", errors.New("only the scheme hmac takes once; remove it")
	}
	switch w.Scheme {
	case SchemeBearer, SchemeHMAC:
		if w.Header == "" && w.Scheme == SchemeHMAC {
			return ".header", errors.New("name the header that has the signature, such as header: X-Signature")
		}
		if naming.Escape(w.Header) != w.Header {
			return ".header", errors.New("expected only a header's name, such as X-Signature")
		}
		return "", nil
	case SchemeGitHub, SchemeSlack, SchemeStripe:
	case SchemeStandard:
		_, err := standard.NewWebhook(w.Secret)
		if err != nil || strings.TrimSpace(w.Secret) == "whsec_" {
			return ".secret", errors.New("a standard secret is base64, usually after whsec_; copy it whole from the sender")
		}
	default:
		schemes := []string{SchemeBearer, SchemeGitHub, SchemeHMAC, SchemeSlack, SchemeStandard, SchemeStripe}
		return ".scheme", fmt.Errorf("there is no scheme %q; %s", w.Scheme, text.Hint(w.Scheme, schemes))
	}
	if w.Header != "" {
		return ".header", fmt.Errorf("the scheme %s has its own headers; remove this one", w.Scheme)
	}
	return "", nil
}

// CheckInboundSubject checks the subject of an event that arrives over HTTP. Unlike [bus.CheckSubject]
// it also refuses prompt subjects, where outside data would be read as a prompt's fields.
func CheckInboundSubject(subject string) error {
	if first, _, _ := strings.Cut(subject, "."); first == "keel" || first == "_INBOX" {
		return fmt.Errorf("%s belongs to NATS or to Keel itself; use a subject of your own", subject)
	}
	return bus.CheckSubject(subject)
}

// LogTriggerWarnings logs the triggers that watch a tool's subject, or whose agent cannot run
// their skill. These are not errors, since the agent may be another process's.
func (c Config) LogTriggerWarnings(log *slog.Logger, index *skills.Index) {
	declared := c.DeclaredAgents()
	for _, kind := range []skills.TriggerType{skills.TriggerEvent, skills.TriggerSchedule} {
		for _, skill := range index.Find(skills.Query{Trigger: kind}) {
			for name, tool := range sorted(c.File.Tools) {
				if kind == skills.TriggerEvent && tool.Subject != "" && naming.Within(tool.Subject, skill.Trigger.Event) {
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

// AgentWarnings returns a line for each pattern in an agent that matches nothing, and each
// fallback that its budget rules out. These are not errors, since a tool may come from a
// process that is not up yet. specs must have an entry for each of the declared agents.
func (c Config) AgentWarnings(specs []events.AgentSpec) (warnings []string) {
	for _, agent := range c.DeclaredAgents() {
		spec := specs[slices.IndexFunc(specs, func(s events.AgentSpec) bool { return s.Name == agent.Name })]
		// These exist only for some agents, and any config may name them.
		tools := append(slices.Clone(spec.Denied), "view_image", "generate_image", "wait_for_event", "remember", "forget")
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
					warnings = append(warnings, c.at(agent.Name, field, fmt.Errorf("nothing matches %q yet; %s", pattern, text.Hint(pattern, known))).Error())
				}
			}
		}
		for _, fallback := range spec.Models[1:] {
			if fallback.Price == nil && spec.Budget.Dollars > 0 {
				err := fmt.Errorf("%s is never called, since a budget in dollars needs its price; give it one under models", fallback.Name())
				warnings = append(warnings, c.at(agent.Name, "fallback", err).Error())
			}
		}
		warn("permissions.tools", tools, agent.Permissions.Tools.Allow, agent.Permissions.Tools.Deny)
		warn("permissions.subagents", subagents, agent.Permissions.Subagents.Allow, agent.Permissions.Subagents.Deny)
		warn("approve", tools, approved)
		warn("auto_approve", tools, agent.AutoApprove)
	}
	return warnings
}

// SandboxWarnings returns what the sandbox lacks on this machine, for the agents that run commands.
func SandboxWarnings(specs []events.AgentSpec) (warnings []string) {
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
