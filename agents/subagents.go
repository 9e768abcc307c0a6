package agents

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

const (
	subagentPrefix = events.SubagentPrefix
	// maxDepth is how many levels of sub-agents may stand under a prompt's run.
	maxDepth = 4
)

func subagentSpec(a Agent) events.ToolSpec {
	return events.ToolSpec{
		Name: subagentPrefix + a.Name, InLoop: true,
		Description: cmp.Or(a.Description, "Hands a task to the agent "+a.Name+"."),
		Parameters: json.RawMessage(`{"type":"object","properties":{"task":{"type":"string","minLength":1,` +
			`"description":"the whole task; the agent sees nothing of this conversation"}},"required":["task"],"additionalProperties":false}`),
	}
}

func isSubagent(tool events.ToolSpec) bool {
	return tool.InLoop && strings.HasPrefix(tool.Name, subagentPrefix)
}

func (s *state) depth() int {
	if s.started.Parent == nil {
		return 0
	}
	return s.started.Parent.Depth
}

func (s *state) root() string {
	if s.started.Parent == nil {
		return s.first.Run
	}
	return s.started.Parent.Root
}

// childStart is the first event of a sub-agent's run. It needs no prompt: its
// session is new, and the guard on a first event makes it start once.
func (s *state) childStart(c events.ToolCall) events.Event {
	var args struct{ Task string }
	_ = json.Unmarshal(c.Arguments, &args) // They are valid against the schema.
	first := events.Event{
		Ref: events.ChildOf(s.first.Run, c), ParentRun: s.first.Run, TraceParent: s.first.TraceParent,
		TriggerDepth: s.first.TriggerDepth, TriggerChain: cmp.Or(s.first.TriggerChain, s.root()),
	}
	first.Data = events.RunStarted{
		Input: args.Task, PromptID: events.ChildPromptID(s.first.Run, c), Cancelled: s.cancel, Lineage: s.started.Lineage,
		Parent: &events.Parent{CallID: c.CallID, Root: s.root(), Depth: s.depth() + 1, Budget: c.Budget, Since: s.call(c.CallID).since},
	}
	return first
}

// report is an ended run as the result of its parent's call, still without the call's name.
func (s *state) report() events.ToolResult {
	result := events.ToolResult{CallID: s.started.Parent.CallID, Status: events.ToolOK, Output: s.ended.Output, Usage: s.usage, Took: s.worked}
	result.EventTime = s.taken.latest("") // So that neither the parent nor its next sub-agent takes that event again.
	if s.ended.Status != events.StatusCompleted {
		why := string(s.ended.Status)
		if s.ended.Error != nil {
			why += ": " + s.ended.Error.Message
		}
		result.Status, result.Output = events.ToolError, strings.TrimSpace("The agent did not finish ("+why+").\n"+result.Output)
	}
	if s.unknown > 0 {
		result.Output = fmt.Sprintf("[The outcome of %d of the agent's tool calls is unknown.]\n%s", s.unknown, result.Output)
	}
	return result
}

// ensureChild starts a sub-agent's run unless it has started, and passes on a cancel.
func (w *Worker) ensureChild(first events.Event) error {
	started, _ := first.Data.(events.RunStarted)
	started.Model = w.firstModel(first.Agent, "")
	first.Data = started
	child := w.run(first.Run)
	if err := child.start(w.life, first); !errors.Is(err, bus.ErrConflict) {
		return err
	}
	if started.Cancelled == nil {
		return nil
	}
	_, s, err := child.advance(w.life, func(s *state, _ time.Time) decision { return s.decideCancel(*started.Cancelled) })
	if started.Cancelled.Damaged && s.ended != nil && s.started.Parent != nil {
		return w.answerCall(w.life, first.ParentRun, s.report()) // Its report may be what was lost.
	}
	return err
}
