package agents

import (
	"fmt"
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// runCalls releases the step's calls to the tool consumers, answers those that
// cannot run, and ends the step when all have a result.
func (s *state) runCalls(agent *pinned) decision {
	for _, c := range s.step.calls {
		if c.released || c.result != nil {
			continue
		}
		if status, why := s.refuse(agent, c.ToolCall); status != events.ToolOK {
			return write{c.ends(status, text.Cut(why, agent.MaxToolOutput))}
		}
		return write{c.ToolCall}
	}
	if slices.ContainsFunc(s.step.calls, func(c call) bool { return c.result == nil }) {
		return rest{}
	}
	return s.endStep()
}

// refuse says why a call cannot run, in words that let the model mend it.
func (s *state) refuse(agent *pinned, c events.ToolCall) (events.ToolStatus, string) {
	var offered []string
	for _, tool := range s.tools(agent) {
		offered = append(offered, tool.Name)
	}
	_, exists := agent.tool(c.Name)
	switch {
	case !exists && !slices.Contains(agent.Denied, c.Name):
		return events.ToolError, fmt.Sprintf("There is no tool %q; %s", text.Line(c.Name, 80), text.Hint(c.Name, offered))
	case !slices.Contains(offered, c.Name):
		return events.ToolDenied, fmt.Sprintf("You are not permitted to use the tool %s.", c.Name)
	case c.RawArguments != "":
		return events.ToolError, "The call did not run: its arguments are not a JSON object. You wrote: " + text.Line(c.RawArguments, 500)
	}
	if err := agent.validators[c.Name].Validate(c.Arguments); err != nil {
		return events.ToolError, "The call did not run: invalid arguments: " + err.Error()
	}
	return events.ToolOK, ""
}

// tools is the agent's tools, less those that the prompt left out.
func (s *state) tools(agent *pinned) []events.ToolSpec {
	if s.started.Tools == nil {
		return agent.Tools
	}
	return slices.DeleteFunc(slices.Clone(agent.Tools), func(t events.ToolSpec) bool { return !matchesAny(s.started.Tools, t.Name) })
}

// callInput is what the holder of a tool.call knows that the log does not.
type callInput struct {
	id         string
	idempotent bool
	claim      events.Claim
	// result is set once this delivery has run the tool.
	result *events.ToolResult
}

// decideCall says what the holder of a tool.call does next.
func (s *state) decideCall(in callInput) decision {
	switch c := s.call(in.id); {
	case c == nil || c.result != nil:
		return rest{}
	case in.result != nil:
		return write{*in.result}
	case s.cancel != nil:
		return rest{} // The loop closes the call.
	case in.idempotent:
		return callTool{*c}
	case c.claim == nil:
		return write{events.ToolStart{CallID: c.CallID, Name: c.Name, Claim: in.claim}}
	case *c.claim == in.claim:
		return callTool{*c}
	case c.claim.Delivery > in.claim.Delivery:
		return yield{}
	default:
		return write{c.interrupted("the worker that ran it stopped")}
	}
}

func (c call) ends(status events.ToolStatus, output string) events.ToolResult {
	return events.ToolResult{CallID: c.CallID, Name: c.Name, Status: status, Output: output}
}

// interrupted is the result of a call that nobody saw end.
func (c call) interrupted(why string) events.ToolResult {
	if c.claim == nil {
		return c.ends(events.ToolError, "The call did not finish: "+why+".")
	}
	return c.ends(events.ToolUnknown, "The outcome is unknown: the call began, but "+why+
		". It may or may not have taken effect. Check before you call it again.")
}
