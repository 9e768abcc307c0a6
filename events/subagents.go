package events

import "strings"

// SubagentPrefix begins the name of the tool that calls a sub-agent. The agent's name follows it.
const SubagentPrefix = "agent__"

// ChildOf returns the run that a call to a sub-agent starts, in a session of its own.
// The same call always gives the same run.
func ChildOf(run string, call ToolCall) Ref {
	return RefOf(strings.TrimPrefix(call.Name, SubagentPrefix), "", ChildPromptID(run, call))
}

// ChildPromptID returns the prompt id of a sub-agent's run, which has no prompt of its own.
func ChildPromptID(run string, call ToolCall) string { return run + ":" + call.CallID }
