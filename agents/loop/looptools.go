package loop

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/skills"
)

// These tools are part of the loop, since they wait or touch only the run's own state. No
// worker runs them, so a call can wait for a year and hold no goroutine.
const (
	sleepTool = "sleep"
	todoTool  = "todo"
	waitTool  = "wait_for_event"
)

// ToolSpecs returns the tools that the loop answers itself, other than sub-agents.
func ToolSpecs() []events.ToolSpec {
	return append(skills.ToolSpecs(), sleepSpec(), todoSpec(), waitSpec())
}

func sleepSpec() events.ToolSpec {
	return events.ToolSpec{
		Name: sleepTool, InLoop: true, Idempotent: true,
		Description: "Waits for a time, from a moment to a year. Waiting costs nothing.",
		Parameters: json.RawMessage(`{"type":"object","properties":{` +
			`"ms":{"type":"integer","minimum":0,"maximum":31622400000,"description":"how long, in milliseconds"}},` +
			`"required":["ms"],"additionalProperties":false}`),
	}
}

func sleepUntil(arguments json.RawMessage, now time.Time) time.Time {
	var args struct{ MS float64 }
	_ = json.Unmarshal(arguments, &args) // They are valid against the schema.
	return now.Add(time.Duration(args.MS) * time.Millisecond)
}

func todoSpec() events.ToolSpec {
	return events.ToolSpec{
		Name: todoTool, InLoop: true, Idempotent: true,
		Description: "Keeps your plan for this conversation. Send the whole list to replace it, or no items to read it. " +
			"At most one item may be in_progress.",
		Parameters: json.RawMessage(`{"type":"object","properties":{"items":{"type":"array","items":{"type":"object","properties":{` +
			`"text":{"type":"string","minLength":1},"status":{"type":"string","enum":["pending","in_progress","completed"]}},` +
			`"required":["text","status"],"additionalProperties":false}}},"additionalProperties":false}`),
	}
}

// todo replaces or reads the plan.
func (c call) todo(plan []events.PlanItem) events.ToolResult {
	var args struct{ Items []events.PlanItem }
	_ = json.Unmarshal(c.dispatched.Arguments, &args) // They are valid against the schema.
	if args.Items != nil {
		plan = args.Items
	}
	shown, err := showPlan(plan)
	if err != nil {
		return c.newResult(events.ToolError, "The plan is unchanged: "+err.Error()+".")
	}
	result := c.newResult(events.ToolOK, shown)
	result.Plan = args.Items
	return result
}

func showPlan(plan []events.PlanItem) (string, error) {
	if len(plan) == 0 {
		return "The plan is empty.", nil
	}
	var lines []string
	inProgress := 0
	for i, item := range plan {
		if item.Status == "in_progress" {
			inProgress++
		}
		lines = append(lines, fmt.Sprintf("%d. [%s] %s", i+1, item.Status, item.Text))
	}
	if inProgress > 1 {
		return "", errors.New("at most one item may be in_progress")
	}
	return strings.Join(lines, "\n"), nil
}

func waitSpec() events.ToolSpec {
	return events.ToolSpec{
		Name: waitTool, InLoop: true, Idempotent: true, Needs: events.NeedsWaitOn,
		Description: "Waits for the next matching event, and returns it. Waiting costs nothing.",
		Parameters: json.RawMessage(`{"type":"object","properties":{` +
			`"subject":{"type":"string","description":"a NATS subject; * and > are wildcards"},` +
			`"filter":{"type":"string","description":"a CEL condition over data, subject, headers and event, such as data.order == 7"},` +
			`"timeout":{"type":["string","number"],"description":"such as 30s, 2h or 7d, or seconds; by default there is none"}},` +
			`"required":["subject"],"additionalProperties":false}`),
	}
}

type waitArgs struct {
	Subject, Filter string
	Timeout         json.RawMessage
}

func readWaitArgs(arguments json.RawMessage) (args waitArgs) {
	_ = json.Unmarshal(arguments, &args) // They are valid against the schema.
	return args
}

// prepareWait adds the subject and the deadline to a call of wait_for_event, or says why it cannot wait.
func prepareWait(c events.ToolCall, waitOn []string, now time.Time) (events.ToolCall, error) {
	args := readWaitArgs(c.Arguments)
	c.Awaits = args.Subject
	written := string(args.Timeout) + "s"
	_ = json.Unmarshal(args.Timeout, &written) // A number of seconds leaves it as it is.
	if args.Timeout != nil && written != "" {
		timeout, err := text.ParseDuration(written)
		if err != nil {
			return c, err
		}
		c.Until = now.Add(timeout)
	}
	return c, checkWait(args.Subject, args.Filter, waitOn)
}

// checkWait says, in words for a model, why an agent cannot wait for such an event.
func checkWait(subject, filter string, waitOn []string) error {
	if err := skills.CheckWait(subject, filter); err != nil {
		return err
	}
	if !slices.ContainsFunc(waitOn, func(pattern string) bool { return naming.Within(subject, pattern) }) {
		return fmt.Errorf("you may not wait on %s; name a subject within %s", subject, strings.Join(waitOn, " or "))
	}
	return nil
}

// maxWaitState bounds the state that a wait carries, since every process with triggers holds all waits in memory.
const maxWaitState = 64 << 10

// waitCondition returns what wait_on demands of the events on a subject, or nil. It has every filter whose
// subject overlaps that one, so that a model cannot get around a filter by waiting on more.
func waitCondition(filters []events.WaitOn, subject string, vars expr.Vars) (*events.WaitCondition, error) {
	filters = slices.DeleteFunc(slices.Clone(filters), func(entry events.WaitOn) bool { return !naming.Overlap(entry.Subject, subject) })
	if len(filters) == 0 {
		return nil, nil
	}
	readsState := slices.ContainsFunc(filters, func(entry events.WaitOn) bool { return strings.Contains(entry.Filter, "state") })
	if !readsState || len(vars["state"]) == 0 {
		delete(vars, "state")
	}
	if size := len(vars["state"]); size > maxWaitState {
		return nil, fmt.Errorf("a filter of wait_on reads the session's state, which has %d bytes, and the limit for that is %d KiB", size, maxWaitState>>10)
	}
	return &events.WaitCondition{Filters: filters, Variables: vars}, nil
}

func waitOf(s *State, c call) Wait {
	return Wait{
		Run: s.First.Run, CallID: c.CallID, Subject: c.dispatched.Awaits, Filter: readWaitArgs(c.dispatched.Arguments).Filter,
		Since: c.since, Until: c.dispatched.Until, Requires: c.dispatched.Requires,
	}
}

// waitHistory is what a run's log says of its calls of wait_for_event.
type waitHistory struct {
	// any says that it has made one.
	any      bool
	consumed []consumedEvent
}

// consumedEvent is an event that ended one of a run's waits, or one of a sub-agent's.
type consumedEvent struct {
	// pattern is what was waited for, or "" for a sub-agent, which may have waited for anything.
	pattern string
	at      time.Time
}

// latest returns the time of the newest consumed event that a wait on a pattern could match again, or zero.
func (w waitHistory) latest(pattern string) (at time.Time) {
	for _, e := range w.consumed {
		if e.at.After(at) && naming.Overlap(cmp.Or(e.pattern, ">"), cmp.Or(pattern, ">")) {
			at = e.at
		}
	}
	return at
}

// waitStart is the time of the oldest event that can end a wait on a pattern. A run's waits
// reach back to its prompt, so that it misses nothing while it is queued, but consume no event twice.
func waitStart(s *State, pattern string) time.Time {
	since := cmp.Or(s.Started.PromptTime, s.First.Time)
	parent, cause := s.Started.Parent, s.Started.Trigger
	switch {
	case parent != nil && !parent.Since.IsZero():
		since = parent.Since
	case cause != nil && !cause.Time.IsZero() && s.Started.Origin == nil:
		since = cause.Time.Add(time.Nanosecond)
	}
	if last := s.waits.latest(pattern); !last.Before(since) {
		return last.Add(time.Nanosecond)
	}
	return since
}

// maxDepth is how many levels of sub-agents a prompt's run may have beneath it.
const maxDepth = 4

// SubagentSpec returns the tool that hands a task to an agent. The description may be empty.
func SubagentSpec(name, description string) events.ToolSpec {
	return events.ToolSpec{
		Name: events.SubagentPrefix + name, InLoop: true,
		Description: cmp.Or(description, "Hands a task to the agent "+name+"."),
		Parameters: json.RawMessage(`{"type":"object","properties":{"task":{"type":"string","minLength":1,` +
			`"description":"the whole task; the agent sees nothing of this conversation"}},"required":["task"],"additionalProperties":false}`),
	}
}

func isSubagent(tool events.ToolSpec) bool {
	return tool.InLoop && strings.HasPrefix(tool.Name, events.SubagentPrefix)
}

// childStart is the first event of a sub-agent's run. It needs no prompt: its
// session is new, and the guard on a first event makes it start once.
func childStart(s *State, c events.ToolCall) events.Event {
	var args struct{ Task string }
	_ = json.Unmarshal(c.Arguments, &args) // They are valid against the schema.
	first := events.Event{
		Ref: events.ChildOf(s.First.Ref, c), ParentRun: s.First.Run, TraceParent: s.First.TraceParent,
		TriggerDepth: s.First.TriggerDepth, TriggerChain: cmp.Or(s.First.TriggerChain, s.root()),
	}
	first.Data = events.RunStarted{
		Input: args.Task, PromptID: events.ChildPromptID(s.First.Run, c), Cancelled: s.Cancel, Lineage: s.Started.Lineage,
		PromptOptions: events.PromptOptions{Caller: s.Started.Caller, Labels: s.Started.Labels, Attended: s.Started.Attended},
		Parent:        &events.Parent{CallID: c.CallID, Root: s.root(), Depth: s.depth() + 1, Budget: c.Budget, Since: s.step.call(c.CallID).since},
	}
	return first
}

// ResultForParent returns an ended sub-agent's run as the result of its parent's call, for [DecideResult].
func ResultForParent(s *State) events.ToolResult {
	result := events.ToolResult{CallID: s.Started.Parent.CallID, Status: events.ToolOK, Output: s.Ended.Output, Usage: s.spent.usage, Took: s.spent.worked}
	result.EventTime = s.waits.latest("") // So that neither the parent nor its next sub-agent consumes that event again.
	if s.Ended.Status != events.StatusCompleted {
		why := string(s.Ended.Status)
		if s.Ended.Error != nil {
			why += ": " + s.Ended.Error.Message
		}
		result.Status, result.Output = events.ToolError, strings.TrimSpace("The agent did not finish ("+why+").\n"+result.Output)
	}
	if s.unknownCalls > 0 {
		result.Output = fmt.Sprintf("[The outcome of %d of the agent's tool calls is unknown.]\n%s", s.unknownCalls, result.Output)
	}
	return result
}
