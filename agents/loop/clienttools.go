package loop

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// A prompt's client tools stay in its run.started, and are never pinned with the agent: a pinned
// agent is shared among users, and outlives their erasure.

// ToolOf returns the run's tool with a name, which is its agent's or its prompt's. It is empty if there is none.
func ToolOf(s *State, agent *PinnedAgent, name string) events.ToolSpec {
	for _, tool := range s.Started.ClientTools {
		if tool.Name == name {
			return clientSpec(tool)
		}
	}
	tool, _ := agent.Tool(name)
	return tool
}

func clientSpec(tool events.ClientTool) events.ToolSpec {
	if len(tool.Parameters) == 0 || string(tool.Parameters) == "null" {
		tool.Parameters = json.RawMessage(`{"type":"object","properties":{}}`)
	}
	return events.ToolSpec{Name: tool.Name, Description: tool.Description, Parameters: tool.Parameters, Client: true}
}

// withClientTools adds the prompt's client tools to those of its agent. A run that a trigger led to
// has no sender to run any, so it loses the agent's.
func withClientTools(s *State, offered []events.ToolSpec) []events.ToolSpec {
	if s.First.TriggerDepth > 0 {
		offered = slices.DeleteFunc(offered, func(t events.ToolSpec) bool { return t.Client })
	}
	for _, tool := range s.Started.ClientTools {
		offered = append(offered, clientSpec(tool))
	}
	return offered
}

// schemaOf returns the schema of a tool's arguments.
func (p *PinnedAgent) schemaOf(tool events.ToolSpec) *expr.Schema {
	if compiled, pinned := p.compiled[tool.Name]; pinned {
		return compiled.schema
	}
	schema, _ := expr.CompileSchema(tool.Parameters) // It was checked with the prompt, and is cached.
	return schema
}

// checkClientTools says why the agent cannot take the prompt's client tools, or returns nil.
func checkClientTools(s *State, agent *PinnedAgent) error {
	var seen []string
	for _, tool := range s.Started.ClientTools {
		if err := naming.CheckTool(tool.Name); err != nil {
			return fmt.Errorf("in client_tools, %w", err)
		}
		if slices.Contains(seen, tool.Name) || isTaken(agent, tool.Name) {
			return fmt.Errorf("in client_tools, %s is the name of another tool; rename it", text.Line(tool.Name, 80))
		}
		if err := expr.CheckParameters(clientSpec(tool).Parameters); err != nil {
			return fmt.Errorf("in client_tools, the parameters of %s: %w", tool.Name, err)
		}
		seen = append(seen, tool.Name)
	}
	return nil
}

// isTaken includes the tools that the agent may not use, or a prompt could pass its own tool off as one of those.
func isTaken(agent *PinnedAgent, name string) bool {
	for prefix := range agent.DownServers {
		if strings.HasPrefix(name, prefix) {
			return true
		}
	}
	return slices.Contains(toolNames(agent.Tools), name) || slices.Contains(agent.Denied, name) || IsReserved(name)
}

// IsReserved reports whether a name is that of one of the loop's own tools, or could be a sub-agent's.
func IsReserved(name string) bool {
	return slices.Contains(toolNames(ToolSpecs()), name) || name == AskUser || strings.HasPrefix(name, events.SubagentPrefix)
}
