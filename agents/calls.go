package agents

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/text"
)

// runCalls moves each of the step's calls as far as the loop can, and ends the
// step when all have a result.
func (s *state) runCalls(in input) decision {
	for _, c := range s.step.calls {
		if next := s.moveCall(in, c); next != nil {
			return next
		}
	}
	if slices.ContainsFunc(s.step.calls, func(c call) bool { return c.result == nil }) {
		return s.park()
	}
	return s.endStep()
}

// moveCall returns nil for a call that has ended, or that waits for something else.
func (s *state) moveCall(in input, c call) decision {
	tool, _ := in.agent.tool(c.Name)
	switch isTodo := tool.InLoop && c.Name == todoTool; {
	case c.result != nil, c.awaitsApproval(), c.release != nil && !isTodo && !isSkillTool(tool):
		return nil
	case c.release != nil && !isTodo:
		return s.concludeSkillTool(c, in.skillUse)
	case in.past == nil:
		return loadPast{}
	case c.release != nil:
		return conclusion(in.agent, c.todo(s.plan(in.past)))
	case c.answer == nil:
		return s.admitCall(in, tool, c)
	case c.answer.Approved:
		return s.release(in, tool, c, c.request.Arguments)
	default:
		return conclusion(in.agent, c.denied())
	}
}

func conclusion(agent *pinned, result events.ToolResult) decision {
	result.Output = text.Cut(result.Output, agent.MaxToolOutput)
	return write{result}
}

// admitCall takes a new call through permissions, middleware, its schema, its
// bound arguments, its warnings and the rules for approval, in that order.
func (s *state) admitCall(in input, tool events.ToolSpec, c call) decision {
	if status, why := s.refusal(in.agent, c.ToolCall); why != "" {
		return conclusion(in.agent, c.ends(status, why))
	}
	switch r := in.rewritten; {
	case c.rewritten != nil && c.rewritten.Refused != "":
		return conclusion(in.agent, c.ends(events.ToolDenied, "The call was refused: "+c.rewritten.Refused))
	case c.rewritten != nil, !in.rewrites:
	case r == nil || r.CallID != c.CallID:
		return rewrite{c.ToolCall}
	case !bytes.Equal(r.Arguments, c.Arguments):
		return write{*r}
	}
	vars := s.callVars(in.past)
	arguments, err := in.agent.finalArguments(tool, c.proposed(), vars)
	if err != nil {
		return conclusion(in.agent, c.ends(events.ToolError, "The call did not run: "+err.Error()))
	}
	var warnings []string
	if tool.Guarded || s.heldByFork(tool) || s.mayRepeatUnfinished(tool) {
		if in.warnings == nil || in.warnings.callID != c.CallID {
			return findWarnings{c.ToolCall, arguments}
		}
		warnings = in.warnings.all
	}
	vars["args"] = arguments
	request, byRule := in.agent.approvalFor(tool, events.ToolCall{CallID: c.CallID, Name: c.Name, Arguments: arguments}, vars, in.now)
	if byRule || len(warnings) > 0 || s.heldByFork(tool) {
		return write{withWarnings(request, warnings)}
	}
	return s.release(in, tool, c, arguments)
}

// callVars is what bound arguments and the rules for approval may read.
func (s *state) callVars(past *events.View) expr.Vars {
	return expr.Vars{"state": s.sessionState(past), "session": expr.String(s.first.Session)}
}

// proposed is a call's arguments as the model, and then middleware, left them.
func (c call) proposed() json.RawMessage {
	if c.rewritten != nil {
		return c.rewritten.Arguments
	}
	return c.Arguments
}

// release lets a call run.
func (s *state) release(in input, tool events.ToolSpec, c call, arguments json.RawMessage) decision {
	released := events.ToolCall{CallID: c.CallID, Name: c.Name, Arguments: arguments}
	switch {
	case tool.InLoop && c.Name == sleepTool:
		released.Until = sleepUntil(arguments, in.now)
	case tool.InLoop && c.Name == waitTool:
		var err error
		if released, err = awaiting(released, in.agent.WaitOn, in.now); err != nil {
			return conclusion(in.agent, c.ends(events.ToolError, "The call did not run: "+err.Error()))
		}
	case isSubagent(tool) && s.spent(in.agent) != "":
		return write{c.ends(events.ToolError, "The call did not run: the budget is spent.")}
	case isSubagent(tool):
		released.ChildRun, released.Budget = events.ChildOf(s.first.Run, released).Run, s.share(in.agent)
	}
	return write{released}
}

// refusal says why the model may not make a call, in words that let it do better.
func (s *state) refusal(agent *pinned, c events.ToolCall) (events.ToolStatus, string) {
	offered := toolNames(s.tools(agent))
	switch tool, exists := agent.tool(c.Name); {
	case !exists && !slices.Contains(agent.Denied, c.Name):
		for _, prefix := range slices.Sorted(maps.Keys(agent.DownServers)) {
			if strings.HasPrefix(c.Name, prefix) {
				return events.ToolError, fmt.Sprintf("There is no tool %q now: its MCP server, %s, is down.", text.Excerpt(c.Name, 80), agent.DownServers[prefix])
			}
		}
		return events.ToolError, fmt.Sprintf("There is no tool %q; %s", text.Excerpt(c.Name, 80), text.Hint(c.Name, offered))
	case isSubagent(tool) && s.depth() == maxDepth:
		return events.ToolDenied, fmt.Sprintf("Sub-agents go only to a depth of %d. Do the task yourself.", maxDepth)
	case !slices.Contains(offered, c.Name):
		return events.ToolDenied, fmt.Sprintf("You are not permitted to use the tool %s.", c.Name)
	case c.RawArguments != "":
		return events.ToolError, "The call did not run: its arguments are not a JSON object. You wrote: " + text.Excerpt(c.RawArguments, 500)
	}
	return "", ""
}

// tools is the agent's tools, less those that the prompt, the leading skill or the depth rules out.
func (s *state) tools(agent *pinned) []events.ToolSpec {
	bySkill := cmp.Or(s.skills.matched, &events.SkillMatched{}).Tools
	return slices.DeleteFunc(slices.Clone(agent.Tools), func(t events.ToolSpec) bool {
		if isSkillTool(t) {
			return s.skills.indexed == nil || len(s.skills.indexed.Enabled) == 0
		}
		leftOutOf := func(patterns []string) bool { return patterns != nil && !text.MatchesAny(patterns, t.Name) }
		return leftOutOf(s.started.Tools) || leftOutOf(bySkill) || isSubagent(t) && s.depth() == maxDepth
	})
}

// park lists what must be in place for the open calls to come back by themselves.
func (s *state) park() decision {
	var p park
	for _, c := range s.step.calls {
		if due := c.due(); !due.IsZero() {
			p.timers = append(p.timers, timer{number: c.event, at: due})
		}
		switch {
		case c.result != nil || c.release == nil:
		case c.release.ChildRun != "":
			p.children = append(p.children, s.childStart(*c.release))
		case c.release.Awaits != "":
			p.waits = append(p.waits, s.waitOf(c))
		}
	}
	return p
}

// due is when a wait ends or an approval expires, if the call has such a time.
func (c call) due() time.Time {
	switch {
	case c.awaitsApproval():
		return c.request.Expires
	case c.release != nil && c.result == nil:
		return c.release.Until
	default:
		return time.Time{}
	}
}

func (c call) ends(status events.ToolStatus, output string) events.ToolResult {
	return events.ToolResult{CallID: c.CallID, Name: c.Name, Status: status, Output: output}
}

// interrupted is the result of a call that nobody saw end.
func (c call) interrupted(why string) events.ToolResult {
	if c.claim == nil {
		return c.ends(events.ToolError, "The call did not finish: "+why)
	}
	return c.ends(events.ToolUnknown, "The outcome is unknown. The call began, and may or may not have taken effect; "+
		"check before you make it again. What happened: "+why)
}
