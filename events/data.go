package events

import (
	"encoding/json"
	"time"
)

// Type is an event's CloudEvents type. It always has two tokens.
type Type string

// The types of event.
const (
	TypeRunStarted        Type = "run.started"
	TypeRunResumed        Type = "run.resumed"
	TypeSkillIndexed      Type = "skill.indexed"
	TypeSkillMatched      Type = "skill.matched"
	TypeSkillLoaded       Type = "skill.loaded"
	TypeStepStart         Type = "step.start"
	TypeLLMChunk          Type = "llm.chunk"
	TypeLLMRetry          Type = "llm.retry"
	TypeLLMResponse       Type = "llm.response"
	TypeApprovalRequested Type = "approval.requested"
	TypeApprovalResolved  Type = "approval.resolved"
	TypeToolCall          Type = "tool.call"
	TypeToolStart         Type = "tool.start"
	TypeToolResult        Type = "tool.result"
	TypeToolRewritten     Type = "tool.rewritten"
	TypeContextCompacted  Type = "context.compacted"
	TypeTimerSet          Type = "timer.set"
	TypeTimerFired        Type = "timer.fired"
	TypeCancelRequested   Type = "cancel.requested"
	TypeStepEnd           Type = "step.end"
	TypeRunEnded          Type = "run.ended"
)

// Data is what an event says.
type Data interface {
	Type() Type
}

// RunStarted is the first event of every run.
type RunStarted struct {
	Input    string `json:"input"`
	PromptID string `json:"prompt_id"`
	// Model is the "provider/id" that the run starts with.
	Model string `json:"model"`
	// PromptModel is the model that the prompt chose, as it named it.
	PromptModel string `json:"prompt_model,omitempty"`
	PromptOptions

	// PromptSeq is the prompt's sequence in KEEL_PROMPTS. It tells the prompt
	// that started this run from a repeat of it.
	PromptSeq uint64 `json:"prompt_seq"`
	// PromptTime is when it was stored.
	PromptTime time.Time `json:"prompt_time,omitzero"`
	// Ticket holds the run's place, if its agent has max_running.
	Ticket uint64 `json:"ticket,omitempty"`
	// Turns is how many turns the session had.
	Turns int `json:"turns"`
	// After is the turn that this run follows, or "" for none.
	After string `json:"after,omitempty"`
	// Replaces is an earlier turn that is left out from now on, since this run retries it.
	Replaces string `json:"replaces,omitempty"`
	// Origin is set in a fork or a retry.
	Origin *Origin `json:"origin,omitempty"`
	// Lineage is set in a run that might repeat another's calls.
	Lineage *Lineage `json:"lineage,omitempty"`
	// Reply is where the answer to keel.ask goes.
	Reply string `json:"reply,omitempty"`
	// Refused says why the prompt cannot run.
	Refused string `json:"refused,omitempty"`
	// Busy is set if the reason is that when_busy is reject.
	Busy bool `json:"busy,omitempty"`
	// Cancelled is set when the run was cancelled while it was still queued.
	Cancelled *CancelRequested `json:"cancelled,omitempty"`
	// Parent is set in a sub-agent's run.
	Parent *Parent `json:"parent,omitempty"`
	// View is the session before the run. Only a recording has it.
	View *View `json:"view,omitempty"`
}

// Parent is the call, in the run that parentrun names, that a sub-agent answers.
type Parent struct {
	CallID string `json:"call_id"`
	// Root is the run at the top, which a prompt started.
	Root string `json:"root,omitempty"`
	// Depth is 1 for the sub-agent of a run that a prompt started.
	Depth int `json:"depth"`
	// Budget is the sub-agent's share of the parent's.
	Budget Budget `json:"budget,omitzero"`
	// Since is the time of the oldest event that the sub-agent's waits take.
	Since time.Time `json:"since,omitzero"`
}

// RunResumed says that a run has got one of its agent's max_running places,
// after it waited or, for a sub-agent, at its start.
type RunResumed struct {
	Ticket uint64 `json:"ticket"`
}

// Claim says which worker is making a call, so that only one does.
type Claim struct {
	// Delivery is how often JetStream had delivered the message that led to the call.
	Delivery uint64 `json:"delivery"`
	// Holder is unique to that delivery. A server that crashes may repeat a count.
	Holder string `json:"holder"`
}

// StepStart begins a step: one model call, and the tool calls that it asks for.
type StepStart struct {
	// Spec is the hash of the [AgentSpec] that the step obeys.
	Spec  string `json:"spec"`
	Model string `json:"model"`
	// Repair, if set, is sent to the model: why its last answer was not accepted.
	Repair string `json:"repair,omitempty"`
	// Guide, in a run's first step, is the workspace's AGENTS.md.
	Guide string `json:"guide,omitempty"`
	Claim
	// Agent is what Spec is the hash of. Only a recording has it, in the first step.
	Agent *AgentSpec `json:"agent,omitempty"`
}

// LLMChunk is a piece of the model's answer, as it streams.
type LLMChunk struct {
	Attempt   int    `json:"attempt"`
	Text      string `json:"text,omitempty"`
	Reasoning string `json:"reasoning,omitempty"`
}

// LLMRetry begins another attempt at the step's model call. The step's earlier
// chunks are void.
type LLMRetry struct {
	// Attempt is the attempt that begins, from 2.
	Attempt int `json:"attempt"`
	// Error is what ended the attempt before it.
	Error string `json:"error"`
	Model string `json:"model"`
	// Failure is set unless a timer.set already told of it, or no model failed.
	Failure *Failure `json:"failure,omitempty"`
	Claim
}

// Failure is a model call that went wrong.
type Failure struct {
	Model   string `json:"model"`
	Message string `json:"message"`
	// Fault is the provider's kind of failure, and RetryAfter the pause that it asked for.
	Fault      string        `json:"fault,omitempty"`
	RetryAfter time.Duration `json:"retry_after,omitempty"`
	// Request is the hash of what was sent.
	Request string `json:"request,omitempty"`
	// Usage is what the call had consumed when it failed.
	Usage Usage `json:"usage,omitzero"`
	// RetryAt is when that model may be called again. If it is zero, this step
	// does not call the model again.
	RetryAt time.Time `json:"retry_at,omitzero"`
}

// LLMResponse is the model's whole answer in one step.
type LLMResponse struct {
	Text      string     `json:"text"`
	Reasoning string     `json:"reasoning"`
	ToolCalls []ToolCall `json:"tool_calls"`
	Finish    Finish     `json:"finish"`
	Usage     Usage      `json:"usage"`
	Opaque    *Opaque    `json:"opaque,omitempty"`
	// Request is the hash of what was sent. The loop sets it, and no provider need.
	Request string `json:"request,omitempty"`
}

// Finish is why a model stopped.
type Finish string

// The reasons for a model to stop.
const (
	FinishStop      Finish = "stop"
	FinishToolCalls Finish = "tool_calls"
	FinishLength    Finish = "length"
	FinishFiltered  Finish = "filtered"
)

// TimerSet parks the run until a given time.
type TimerSet struct {
	Until  time.Time `json:"until"`
	Reason string    `json:"reason"`
	// Failure is the model call that the run waits to try again, if any.
	Failure *Failure `json:"failure,omitempty"`
	// SlotFor names a model if Until is the run's turn under its provider's rate limit.
	SlotFor string `json:"slot_for,omitempty"`
	// PerMinute is that limit.
	PerMinute int `json:"per_minute,omitempty"`
}

// TimerFired ends the wait that a [TimerSet] began.
type TimerFired struct{}

// CancelRequested stops the run's model call and tools.
type CancelRequested struct {
	By     string `json:"by"`
	Reason string `json:"reason"`
	// Damaged means that the store has lost something that the run needs. It ends with an error.
	Damaged bool `json:"damaged,omitempty"`
}

// StepEnd closes a step. Every step has one.
type StepEnd struct {
	Usage Usage `json:"usage"`
	// Error is why the step has no response, unless it was cancelled.
	Error *Error `json:"error,omitempty"`
	// Failure is the step's last model call, if it failed and was not tried again.
	Failure *Failure `json:"failure,omitempty"`
}

// RunEnded is the last event of every run.
type RunEnded struct {
	Status Status `json:"status"`
	Output string `json:"output"`
	// Result is the answer as JSON, valid against the output schema, if there is one.
	Result json.RawMessage `json:"result,omitempty"`
	Usage  Usage           `json:"usage"`
	Error  *Error          `json:"error,omitempty"`
	// Spent names the limit that an over_budget run reached: tokens, dollars or time.
	Spent string `json:"spent,omitempty"`
	// UnknownCalls counts the tool calls that ended as [ToolUnknown].
	UnknownCalls int `json:"unknown_calls,omitempty"`
}

// Answer is the reply to keel.ask.
type Answer struct {
	Run     string `json:"run"`
	Session string `json:"session"`
	RunEnded
	// DataRef replaces Output and Result if they do not fit in a NATS message.
	DataRef string `json:"dataref,omitempty"`
}

// Status is where a run stands. Later versions may add to these.
type Status string

// The statuses of a run that has not ended.
const (
	StatusQueued  Status = "queued"
	StatusRunning Status = "running"
	StatusWaiting Status = "waiting"
)

// The statuses of a run that has ended.
const (
	StatusCompleted  Status = "completed"
	StatusMaxSteps   Status = "max_steps"
	StatusOverBudget Status = "over_budget"
	StatusCancelled  Status = "cancelled"
	StatusError      Status = "error"
)

// Error is why a run failed.
type Error struct {
	Source  Source `json:"source"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return string(e.Source) + ": " + e.Message }

// Source is the part that made a run fail.
type Source string

// The sources of an [Error].
const (
	// SourcePrompt means that the prompt was refused.
	SourcePrompt Source = "prompt"
	// SourceProvider means that no model gave an answer that could be used.
	SourceProvider Source = "provider"
	// SourceMemory means that the request does not fit the model's window.
	SourceMemory Source = "memory"
	// SourceTool is reserved. A tool's failure goes to the model, and so far ends no run.
	SourceTool Source = "tool"
	// SourceEngine means that Keel itself could not go on, as with a full or damaged store.
	SourceEngine Source = "engine"
)
