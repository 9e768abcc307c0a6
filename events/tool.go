package events

import (
	"bytes"
	"encoding/json"
	"time"

	"github.com/keel-agents/keel/internal/text"
)

// ToolCall is a model's request to run a tool. It is written as an event once the call
// has been checked and, if need be, approved: the tool may now run.
type ToolCall struct {
	// CallID is unique in its run.
	CallID string `json:"call_id"`
	// Name is the tool's.
	Name string `json:"name"`
	// Arguments is always a JSON object: if RawArguments is set, the one that it holds in a
	// code fence or a string, or else an empty one. In the event, it is what the tool gets.
	Arguments json.RawMessage `json:"arguments"`
	// RawArguments is what the model wrote, if that was not a JSON object.
	RawArguments string `json:"raw_arguments,omitempty"`

	// Until, in the event of a call to sleep or wait_for_event, is when it ends at the latest.
	Until time.Time `json:"until,omitzero"`
	// Awaits, in the event of a call to wait_for_event, is its subject.
	Awaits string `json:"awaits,omitempty"`
	// Requires, there too, is what the agent's wait_on demands of the event, if anything.
	Requires *WaitCondition `json:"requires,omitempty"`
	// Client, in the event, says that whoever sent the prompt runs the tool.
	Client bool `json:"client,omitempty"`
	// ChildRun and Budget, in the event of a call to a sub-agent, are its run and
	// its share of this run's budget.
	ChildRun string `json:"child_run,omitempty"`
	Budget   Budget `json:"budget,omitzero"`
}

// Type implements [Data].
func (ToolCall) Type() Type { return TypeToolCall }

// NewToolCall makes a call from the argument text that a model wrote. Empty text and null
// become an empty object. Any other text that is not an object goes in RawArguments.
func NewToolCall(id, name, arguments string) ToolCall {
	call := ToolCall{CallID: id, Name: name, Arguments: json.RawMessage("{}")}
	written := bytes.ToValidUTF8(bytes.TrimSpace([]byte(arguments)), []byte("\uFFFD"))
	if len(written) == 0 || string(written) == "null" {
		return call
	}
	var object bytes.Buffer
	err := json.Compact(&object, written)
	if err != nil || !isObject(written) || text.TooDeep(written) {
		call.RawArguments = arguments
		return call
	}
	call.Arguments = object.Bytes()
	return call
}

// Waits reports whether the event is of a call that waits for a time, an event or a sub-agent.
func (c ToolCall) Waits() bool { return !c.Until.IsZero() || c.Awaits != "" || c.ChildRun != "" }

// WaitCondition is the filters of wait_on that apply to a wait, with the values of the run that they read.
type WaitCondition struct {
	Filters []WaitOn `json:"filters"`
	// Variables has caller and session, and the state if a filter mentions it.
	Variables map[string]json.RawMessage `json:"variables"`
}

// ToolRewritten is written when middleware changes a call's arguments, or refuses it. It
// comes before any approval, so a person sees the new arguments.
type ToolRewritten struct {
	// CallID and Name are those of the model's [ToolCall].
	CallID string `json:"call_id"`
	Name   string `json:"name"`
	// Arguments replaces the model's.
	Arguments json.RawMessage `json:"arguments,omitempty"`
	// Refused is why the call may not run, if it may not.
	Refused string `json:"refused,omitempty"`
}

// Type implements [Data].
func (ToolRewritten) Type() Type { return TypeToolRewritten }

// ApprovalRequested is written when a call needs a person to approve it. The call waits,
// and holds no worker, until the [ApprovalResolved].
type ApprovalRequested struct {
	// CallID and Name are those of the model's [ToolCall].
	CallID string `json:"call_id"`
	Name   string `json:"name"`
	// Arguments is exactly what the tool gets if the call is approved.
	Arguments json.RawMessage `json:"arguments"`
	// Reason is what to show the person: the warnings, then the rule's condition that
	// held, or why it could not be evaluated.
	Reason string `json:"reason,omitempty"`
	// Warnings is why the call waits whatever the agent's rules say. If there are any,
	// a person must read them: no remembered answer, such as "always", may approve it.
	Warnings []string `json:"warnings,omitempty"`
	// ActsAs names the other tools whose work this call does, by [ToolSpec.ActsAs]. A remembered answer
	// covers it only if that was given to a call with the same ones.
	ActsAs []string `json:"acts_as,omitempty"`
	// Self says that the run's own user may answer: every rule that asks has self: true,
	// and there are no warnings.
	Self bool `json:"self,omitempty"`
	// VoidOn is the events that withdraw the approval, if any do.
	VoidOn *VoidCondition `json:"void_on,omitempty"`
	// Expires is when the call is denied if nobody has answered. If it is zero, it waits for ever.
	Expires time.Time `json:"expires,omitzero"`
}

// Type implements [Data].
func (ApprovalRequested) Type() Type { return TypeApprovalRequested }

// ApprovalResolved is written for the first answer to an [ApprovalRequested], or when it
// expires. Later answers are refused.
type ApprovalResolved struct {
	// CallID is the call that waited.
	CallID string `json:"call_id"`
	// Approved lets the call run. Otherwise it ends as [ToolDenied].
	Approved bool `json:"approved"`
	// By and Reason are as the answer gave them. Either may be empty.
	By     string `json:"by"`
	Reason string `json:"reason"`
	// Caller is who answered, if the answer had a caller.
	Caller Caller `json:"caller,omitzero"`
	// Correction is set if the call was approved with other arguments.
	Correction *Correction `json:"correction,omitempty"`
	// Request identifies the request that answered. Every worker hears it, and this tells
	// their copies from a second answer.
	Request string `json:"request,omitempty"`
}

// Type implements [Data].
func (ApprovalResolved) Type() Type { return TypeApprovalResolved }

// ToolStart is written before a tool that is not idempotent begins. If its worker then
// dies, the call ends as [ToolUnknown] and is not made again.
type ToolStart struct {
	// CallID and Name are those of the [ToolCall].
	CallID string `json:"call_id"`
	Name   string `json:"name"`
	// Idempotent says that the tool may be run again after all. The event then only marks the
	// moment from which no void_on can withdraw the call's approval.
	Idempotent bool `json:"idempotent,omitempty"`
	// TokenHash, for a long job, is the SHA-256 of the token in its result's URL and subject. The token
	// itself is never logged. A job has this event even if its tool is idempotent, once for each try.
	TokenHash string `json:"token_hash,omitempty"`
	Claim
}

// Type implements [Data].
func (ToolStart) Type() Type { return TypeToolStart }

// ToolResult is written when a tool call ends. Every call has exactly one, even if it
// was invalid, denied or cancelled.
type ToolResult struct {
	// CallID and Name are those of the [ToolCall].
	CallID string     `json:"call_id"`
	Name   string     `json:"name"`
	Status ToolStatus `json:"status"`
	// Output is what the model is told: the result, or why there is none.
	Output string `json:"output"`
	// Withdrawn says that the call is denied because a void_on withdrew its approval. If nobody had
	// answered by then, the call has no [ApprovalResolved].
	Withdrawn bool `json:"withdrawn,omitempty"`

	// Attachments is the files, such as images, that the tool returned for the model.
	Attachments []Attachment `json:"attachments,omitempty"`
	// State is a JSON merge patch on the session's state.
	State json.RawMessage `json:"state,omitempty"`
	// Plan, unless it is nil, replaces the session's plan.
	Plan []PlanItem `json:"plan,omitzero"`
	// EventTime, for wait_for_event, is when the event that ended the wait was stored.
	EventTime time.Time `json:"event_time,omitzero"`
	// Usage, for a call to a sub-agent, is what its run consumed.
	Usage Usage `json:"usage,omitzero"`
	// Recorded, in a recorded fork, says that the tool did not run. It is the run and the call that the result is from, with a space between.
	Recorded string `json:"recorded,omitempty"`
	// Took is how long the call worked, not counting waits.
	Took time.Duration `json:"took,omitempty"`
}

// Type implements [Data].
func (ToolResult) Type() Type { return TypeToolResult }

// Message returns the result as it enters the conversation.
func (r ToolResult) Message() Message {
	m := Message{Role: RoleTool, Text: r.Output, CallID: r.CallID, Name: r.Name}
	if r.Status != ToolOK {
		m.Failed, m.Status = true, r.Status
	}
	return m
}

// ToolStatus is how a tool call ended.
type ToolStatus string

// The ways for a tool call to end.
const (
	// ToolOK means that the tool succeeded.
	ToolOK ToolStatus = "ok"
	// ToolError means that the tool failed, or that the call was invalid.
	ToolError ToolStatus = "error"
	// ToolDenied means that the call was not allowed, and did not run.
	ToolDenied ToolStatus = "denied"
	// ToolUnknown means that a tool that is not idempotent began, and nobody
	// saw it end. It may or may not have had its effect.
	ToolUnknown ToolStatus = "unknown"
)

// PlanItem is one entry of the plan that the todo tool keeps.
type PlanItem struct {
	Text string `json:"text"`
	// Status is pending, in_progress or completed.
	Status string `json:"status"`
}
