package agents

import (
	"bytes"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/skills"
)

// equip gives a spec the tools that its agent may use, as the model sees them.
func (c *Catalog) equip(spec *events.AgentSpec, a Agent) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	existing := c.existingTools(spec.Host)
	for _, name := range slices.Sorted(maps.Keys(existing)) {
		switch tool := existing[name]; {
		case !meets(spec, tool.Needs):
		case !allows(a.Permissions, tool):
			spec.Denied = append(spec.Denied, name)
		default:
			tool.Parameters, tool.Approve = withoutProperties(tool.Parameters, tool.Bind), approvalsOf(a, tool)
			if tool.Needs == events.NeedsWaitOn {
				tool.Description += " Its subject must lie within " + strings.Join(spec.WaitOn, " or ")
			}
			spec.Tools = append(spec.Tools, tool)
		}
	}

	servers := slices.Clone(c.servers)
	for _, peer := range c.peers {
		servers = append(servers, peer.Servers...)
	}
	spec.DownServers = map[string]string{}
	for _, server := range servers {
		upSomewhere := slices.ContainsFunc(servers, func(s events.ServerStatus) bool { return s.Name == server.Name && s.Up() })
		if !upSomewhere && a.Permissions.MCPs.Allows(server.Name) {
			spec.DownServers[server.Prefix] = server.Name
		}
	}
}

func meets(spec *events.AgentSpec, need events.Need) bool {
	switch need {
	case events.NeedsVision:
		return sees(spec.Models[0])
	case events.NeedsImageModel:
		return spec.ImageModel != nil
	case events.NeedsWaitOn:
		return len(spec.WaitOn) > 0
	default:
		return true
	}
}

// existingTools returns every tool that an agent on a host could call: the loop's
// own, over them other workers', and over those this one's.
func (c *Catalog) existingTools(host string) map[string]events.ToolSpec {
	existing := map[string]events.ToolSpec{}
	for _, tool := range c.loopTools() {
		existing[tool.Name] = tool
	}
	for _, peer := range c.peers {
		for _, tool := range peer.Tools {
			if !tool.InLoop && (!tool.OnHost || peer.Host == host) {
				existing[tool.Name] = tool
			}
		}
	}
	for _, spec := range c.tools.Specs() {
		existing[spec.Name] = spec
	}
	return existing
}

func (c *Catalog) loopTools() []events.ToolSpec {
	specs := append(skills.ToolSpecs(), sleepSpec(), todoSpec(), waitSpec())
	for _, name := range slices.Sorted(maps.Keys(c.agents)) {
		specs = append(specs, subagentSpec(c.agents[name]))
	}
	return specs
}

func allows(p Permissions, tool events.ToolSpec) bool {
	switch agent, isAgent := strings.CutPrefix(tool.Name, subagentPrefix); {
	case isAgent && tool.InLoop:
		return p.Subagents.Allows(agent)
	case isSkillTool(tool):
		return len(p.Skills.Allow) > 0 || p.Skills.Deny != nil
	case tool.Server != "":
		return p.MCPs.Allows(tool.Server)
	default:
		return p.Tools.Allows(tool.Name)
	}
}

// approvals returns the rules by which a tool's calls wait, the agent's own first.
func approvalsOf(a Agent, tool events.ToolSpec) []events.Approval {
	var rules []events.Approval
	for _, rule := range a.Approve {
		if text.MatchesAny([]string{rule.Tool}, tool.Name) {
			rules = append(rules, rule)
		}
	}
	if tool.Sensitive && !text.MatchesAny(a.AutoApprove, tool.Name) {
		rules = append(rules, events.Approval{Tool: tool.Name})
	}
	return rules
}

// withoutProperties hides bound arguments from a schema.
func withoutProperties(parameters json.RawMessage, bound map[string]string) json.RawMessage {
	if len(bound) == 0 {
		return parameters
	}
	return editObject(parameters, func(key string, value json.RawMessage) json.RawMessage {
		var required []string
		switch {
		case key == "properties":
			return withoutKeys(value, bound)
		case key == "required" && json.Unmarshal(value, &required) == nil:
			value, _ = json.Marshal(slices.DeleteFunc(required, func(name string) bool { return bound[name] != "" }))
		}
		return value
	})
}

// withoutKeys ignores letter case, as Go does when it decodes the arguments.
func withoutKeys(object json.RawMessage, bound map[string]string) json.RawMessage {
	return editObject(object, func(key string, value json.RawMessage) json.RawMessage {
		for name := range bound {
			if strings.EqualFold(name, key) {
				return nil
			}
		}
		return value
	})
}

// editObject replaces each member's value, or drops it for nil, and keeps their order.
func editObject(object json.RawMessage, edit func(key string, value json.RawMessage) json.RawMessage) json.RawMessage {
	dec := json.NewDecoder(bytes.NewReader(object))
	if open, _ := dec.Token(); open != json.Delim('{') {
		return object
	}
	var members [][]byte
	for dec.More() {
		token, _ := dec.Token()
		key, _ := token.(string)
		var value json.RawMessage
		if dec.Decode(&value) != nil {
			return object
		}
		if value = edit(key, value); value != nil {
			members = append(members, slices.Concat(expr.String(key), []byte(":"), value))
		}
	}
	return slices.Concat([]byte("{"), bytes.Join(members, []byte(",")), []byte("}"))
}
