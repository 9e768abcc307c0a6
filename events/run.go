package events

import (
	"encoding/json"
	"time"
)

// RunStarted is the first event of every run. It is written when the session takes up
// the prompt, or when a parent calls the sub-agent. A prompt that is refused gets one too.
type RunStarted struct {
	// Input is the prompt's text.
	Input string `json:"input"`
	// PromptID is the prompt's id, which Keel gives to one that has none.
	PromptID string `json:"prompt_id"`
	// Model is the "provider/id" that the run starts with.
	Model string `json:"model"`
	// PromptModel is the model that the prompt chose, as it named it.
	PromptModel string `json:"prompt_model,omitempty"`
	// PromptOptions is the rest of the prompt.
	PromptOptions

	// Sent is set if a hook changed Input, or a user's message in History. It has a digest of each of
	// those as it was sent, with Input's last, by which a later prompt's history is still recognized.
	Sent []string `json:"sent,omitempty"`

	// PromptSeq is the prompt's sequence in KEEL_PROMPTS. It tells the prompt
	// that started this run from a repeat of it.
	PromptSeq uint64 `json:"prompt_seq"`
	// PromptTime is when the prompt was stored. The run was queued from then until this event.
	PromptTime time.Time `json:"prompt_time,omitzero"`
	// Ticket identifies the run's concurrency slot, if its agent has max_running.
	Ticket uint64 `json:"ticket,omitempty"`
	// Turns is how many turns the session had before this run.
	Turns int `json:"turns"`
	// After is the turn that this run follows, or "" for none.
	After string `json:"after,omitempty"`
	// Replaces is an earlier turn that is left out from now on, since this run retries it.
	Replaces string `json:"replaces,omitempty"`
	// Origin is set in a fork or a retry.
	Origin *Origin `json:"origin,omitempty"`
	// Lineage is set in a run that might repeat another's calls.
	Lineage *Lineage `json:"lineage,omitempty"`
	// Reply is the subject that gets the [Answer], if the prompt came by keel.ask.
	Reply string `json:"reply,omitempty"`
	// Refused says why the prompt cannot run. The run then ends at once, with that error.
	Refused string `json:"refused,omitempty"`
	// Busy says that it was refused because the session had a run, and when_busy is reject.
	Busy bool `json:"busy,omitempty"`
	// Quota is set if a quota refused it. The run then ends with [StatusOverBudget], and can be retried.
	Quota *QuotaExceeded `json:"quota,omitempty"`
	// Cancelled is set when the run was cancelled while it was still queued.
	Cancelled *CancelRequested `json:"cancelled,omitempty"`
	// Joined is the run that took the prompt in, under when_busy: steer. This run then takes no
	// step, and ends as that one does. See [RunSteered].
	Joined string `json:"joined,omitempty"`
	// Parent is set in a sub-agent's run.
	Parent *Parent `json:"parent,omitempty"`
	// View is the session before the run. It is not in the log: a recording adds it, so
	// that the run can be verified without the store.
	View *View `json:"view,omitempty"`
}

// Type implements [Data].
func (RunStarted) Type() Type { return TypeRunStarted }

// Parent is the call that started a sub-agent's run. The event's ParentRun made it.
type Parent struct {
	// CallID is the parent's tool call, whose result is the sub-agent's answer.
	CallID string `json:"call_id"`
	// Root is the run at the top, which a prompt started.
	Root string `json:"root,omitempty"`
	// Depth is 1 for the sub-agent of a run that a prompt started.
	Depth int `json:"depth"`
	// Budget is the sub-agent's share of the parent's.
	Budget Budget `json:"budget,omitzero"`
	// Since is the time of the oldest event that the sub-agent's wait_for_event can match.
	Since time.Time `json:"since,omitzero"`
}

// Origin is the earlier run that a fork or a retry continues from, and the steps of it that are kept.
type Origin struct {
	Kind OriginKind `json:"kind"`
	// Run is the earlier run.
	Run string `json:"run"`
	// Step is the first step of that run which is not kept. This run does it anew.
	Step int `json:"step"`
	// Key is the idempotency key of the request for a fork, if it had one. It tells a
	// repeat of that request from another.
	Key string `json:"key,omitempty"`

	// Model and System, if set, replace the agent's.
	Model  string  `json:"model,omitempty"`
	System *string `json:"system,omitempty"`

	// Messages is the kept steps, which follow the input.
	Messages []Message `json:"messages,omitempty"`
	// Patches, Plan and Files are what their tools did to the session.
	Patches []json.RawMessage `json:"patches,omitempty"`
	Plan    []PlanItem        `json:"plan,omitzero"`
	Files   []FileUse         `json:"files,omitempty"`
	// Compacted is their latest compaction, with Kept counted from the last of Messages.
	Compacted *ContextCompacted `json:"compacted,omitempty"`
	// Turn is the turn of the session that a retry replaces.
	Turn string `json:"turn,omitempty"`
}

// OriginKind is how a run continues from another.
type OriginKind string

// The kinds of [Origin].
const (
	// OriginFork continues in a new session, and leaves the original as it is.
	OriginFork OriginKind = "fork"
	// OriginRetry continues in the same session, and replaces the original there.
	OriginRetry OriginKind = "retry"
)

// FileUse says that a tool read, wrote or removed a file.
type FileUse struct {
	Path string `json:"path"`
	// Gone says that it was removed.
	Gone bool `json:"gone,omitempty"`
}

// Lineage names the earlier runs whose calls a run might make a second time. A fork
// or a retry has it, and passes it on to its sub-agents and to its own retry.
type Lineage struct {
	// ForkOf is the run that was forked. Calls that are not idempotent then wait for approval.
	ForkOf string `json:"fork_of,omitempty"`
	// Live lets a fork's calls run without that approval.
	Live bool `json:"live,omitempty"`
	// Recorded gives each call that the original made the result that it had there.
	Recorded bool `json:"recorded,omitempty"`
	// Unfinished is the sub-agents' runs that did not complete before a retry. The model
	// was not told of their calls, so one that repeats any waits for approval.
	Unfinished []string `json:"unfinished,omitempty"`
}

// RunResumed is written when a run gets one of its agent's max_running slots: after a wait,
// during which it holds none, or at a sub-agent's start. A run whose prompt joined another
// has it too, with no ticket, once that one has ended.
type RunResumed struct {
	// Ticket identifies the slot.
	Ticket uint64 `json:"ticket"`
}

// Type implements [Data].
func (RunResumed) Type() Type { return TypeRunResumed }

// TimerSet is written when a model call must wait: before a retry, or for the provider's
// rate limit. The run holds no worker until the [TimerFired].
type TimerSet struct {
	// Until is when the timer fires.
	Until time.Time `json:"until"`
	// Reason says, for people, what the run waits for.
	Reason string `json:"reason"`
	// Failure is the model call that the run waits to try again, if any.
	Failure *Failure `json:"failure,omitempty"`
	// ReservedFor names a model if Until is the time that its provider's rate limit has reserved for this run.
	ReservedFor string `json:"slot_for,omitempty"`
	// PerMinute is that limit, in requests.
	PerMinute int `json:"per_minute,omitempty"`
}

// Type implements [Data].
func (TimerSet) Type() Type { return TypeTimerSet }

// TimerFired is written when the time of a [TimerSet] has come.
type TimerFired struct{}

// Type implements [Data].
func (TimerFired) Type() Type { return TypeTimerFired }

// CancelRequested is written when someone cancels the run. It stops the model call, the
// tools and the sub-agents. The open calls still get their results, and [RunEnded] follows.
type CancelRequested struct {
	// By and Reason are as the request gave them. Either may be empty.
	By     string `json:"by"`
	Reason string `json:"reason"`
	// Caller is who cancelled, if the request had a caller.
	Caller Caller `json:"caller,omitzero"`
	// Damaged means that Keel itself stopped the run, because the store has lost something
	// that it needs. It ends with [StatusError].
	Damaged bool `json:"damaged,omitempty"`
}

// Type implements [Data].
func (CancelRequested) Type() Type { return TypeCancelRequested }

// RunEnded is the last event of every run, however it ends.
type RunEnded struct {
	// Status is how it ended.
	Status Status `json:"status"`
	// Output is the text of the model's answer. A run that did not complete may have none.
	Output string `json:"output"`
	// Cut says that Output is only what was streamed before a cancel or a failure.
	Cut bool `json:"cut,omitempty"`
	// Result is the answer as JSON, valid against the output schema, if there is one.
	Result json.RawMessage `json:"result,omitempty"`
	// Usage is the total of the run and its sub-agents.
	Usage Usage `json:"usage"`
	// Error is set if Status is [StatusError].
	Error *Error `json:"error,omitempty"`
	// Spent names the limit that an over_budget run reached: tokens, dollars, time or runs.
	Spent string `json:"spent,omitempty"`
	// Quota is set if a quota ended the run, and not its own budget.
	Quota *QuotaExceeded `json:"quota,omitempty"`
	// UnknownCalls counts the tool calls that ended as [ToolUnknown].
	UnknownCalls int `json:"unknown_calls,omitempty"`
	// Joined is the run whose end this repeats, if the prompt joined one. Only that run counts the usage.
	Joined string `json:"joined,omitempty"`
}

// Type implements [Data].
func (RunEnded) Type() Type { return TypeRunEnded }

// Answer is the reply to keel.ask: the data of the run's last event, and whose it is.
type Answer struct {
	Run     string `json:"run"`
	Session string `json:"session"`
	RunEnded
	// DataRef is set in place of Output and Result if they do not fit in a NATS message.
	// It is a URL in the object store, like that of an [Event].
	DataRef string `json:"dataref,omitempty"`
}

// Status is the state of a run. Later versions may add to these.
type Status string

// The statuses of a run that has not ended.
const (
	// StatusQueued means that its prompt is stored, and it has no event yet.
	StatusQueued Status = "queued"
	// StatusRunning means that it has started, and is not waiting.
	StatusRunning Status = "running"
	// StatusWaiting means that it waits, as for an approval, a time or an event.
	StatusWaiting Status = "waiting"
)

// The statuses of a run that has ended.
const (
	// StatusCompleted means that the model gave its answer.
	StatusCompleted Status = "completed"
	// StatusMaxSteps means that it reached its agent's max_steps first.
	StatusMaxSteps Status = "max_steps"
	// StatusOverBudget means that it reached a limit of its [Budget], or a quota, first.
	StatusOverBudget Status = "over_budget"
	// StatusCancelled means that it was cancelled.
	StatusCancelled Status = "cancelled"
	// StatusError means that it failed. Its [Error] says why.
	StatusError Status = "error"
)

// Error is why a run or a step failed.
type Error struct {
	// Source is for programs to switch on.
	Source Source `json:"source"`
	// Message is for people, and its wording may change.
	Message string `json:"message"`
}

// Error returns "source: message".
func (e *Error) Error() string { return string(e.Source) + ": " + e.Message }

// Source is the part of the system that made a run fail.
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
	// SourceHook means that a hook refused the answer, or failed. See [HookResult].
	SourceHook Source = "hook"
	// SourceEngine means that Keel itself could not go on, as with a full or damaged store.
	SourceEngine Source = "engine"
)

// LogDamaged is never stored. Readers put it where events are missing from a log, or
// cannot be read. It has the sequence number of the last of them.
type LogDamaged struct {
	// Reason says, for people, what is wrong.
	Reason string `json:"reason"`
}

// Type implements [Data].
func (LogDamaged) Type() Type { return TypeLogDamaged }
