package events

import (
	"encoding/json"
	"time"
)

// ToolCall is a model's request to run a tool. As an event, it says that the
// call may now run.
type ToolCall struct {
	// CallID is unique in its run.
	CallID string `json:"call_id"`
	Name   string `json:"name"`
	// Arguments is always a JSON object: an empty one if RawArguments is set.
	Arguments json.RawMessage `json:"arguments"`
	// RawArguments is what the model wrote, if that was not a JSON object.
	RawArguments string `json:"raw_arguments,omitempty"`

	// Until, in the event of a call to sleep or wait_for_event, is when it ends at the latest.
	Until time.Time `json:"until,omitzero"`
	// Awaits, in the event of a call to wait_for_event, is its subject.
	Awaits string `json:"awaits,omitempty"`
	// ChildRun and Budget, in the event of a call to a sub-agent, are its run and
	// its share of this run's budget.
	ChildRun string `json:"child_run,omitempty"`
	Budget   Budget `json:"budget,omitzero"`
}

// Waits reports whether the event is of a call that waits for a time, an event or a sub-agent.
func (c ToolCall) Waits() bool { return !c.Until.IsZero() || c.Awaits != "" || c.ChildRun != "" }

// ToolRewritten says that middleware changed a call's arguments, or refused it.
type ToolRewritten struct {
	CallID    string          `json:"call_id"`
	Name      string          `json:"name"`
	Arguments json.RawMessage `json:"arguments,omitempty"`
	Refused   string          `json:"refused,omitempty"`
}

// ApprovalRequested parks a call until a person answers.
type ApprovalRequested struct {
	CallID string `json:"call_id"`
	Name   string `json:"name"`
	// Arguments is exactly what the tool gets if the call is approved.
	Arguments json.RawMessage `json:"arguments"`
	// Reason is what to show the person: the warnings, then the rule's condition that
	// held, or why it could not be evaluated.
	Reason string `json:"reason,omitempty"`
	// Warnings is why the call waits whatever the agent's rules say. If there are any,
	// a person must read them: no standing answer, such as "always", may approve it.
	Warnings []string `json:"warnings,omitempty"`
	// Expires is when the call is denied if nobody has answered.
	Expires time.Time `json:"expires,omitzero"`
}

// ApprovalResolved is the one answer to an [ApprovalRequested].
type ApprovalResolved struct {
	CallID   string `json:"call_id"`
	Approved bool   `json:"approved"`
	By       string `json:"by"`
	Reason   string `json:"reason"`
	// Request tells a second answer from a second worker hearing the first.
	Request string `json:"request,omitempty"`
}

// ToolStart is stored before a tool that is not idempotent begins.
type ToolStart struct {
	CallID string `json:"call_id"`
	Name   string `json:"name"`
	Claim
}

// ToolResult ends a tool call. Every call has exactly one.
type ToolResult struct {
	CallID string     `json:"call_id"`
	Name   string     `json:"name"`
	Status ToolStatus `json:"status"`
	Output string     `json:"output"`

	Attachments []Attachment `json:"attachments,omitempty"`
	// State is a JSON merge patch on the session's state.
	State json.RawMessage `json:"state,omitempty"`
	// Plan replaces the session's plan.
	Plan []PlanItem `json:"plan,omitzero"`
	// EventTime is when the event that ended a wait was stored.
	EventTime time.Time `json:"event_time,omitzero"`
	// Usage is a sub-agent's.
	Usage Usage `json:"usage,omitzero"`
	// Took is the time that the call worked, and did not wait.
	Took time.Duration `json:"took,omitempty"`
}

// PlanItem is one entry of the plan that the todo tool keeps.
type PlanItem struct {
	Text string `json:"text"`
	// Status is pending, in_progress or completed.
	Status string `json:"status"`
}

// ToolStatus is how a tool call ended.
type ToolStatus string

// The ways for a tool call to end.
const (
	ToolOK     ToolStatus = "ok"
	ToolError  ToolStatus = "error"
	ToolDenied ToolStatus = "denied"
	// ToolUnknown means that a tool that is not idempotent began, and nobody
	// saw it end. It may or may not have had its effect.
	ToolUnknown ToolStatus = "unknown"
)
