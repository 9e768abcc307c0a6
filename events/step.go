package events

import (
	"encoding/json"
	"time"
)

// StepStart is written before the model is called. It begins a step: one model call,
// and the tool calls that it asks for.
type StepStart struct {
	// Spec is the hash of the [AgentSpec] that the step obeys.
	Spec string `json:"spec"`
	// Model is the "provider/id" of the first attempt.
	Model string `json:"model"`
	// Repair, if set, is sent to the model: why its last answer was not accepted.
	Repair string `json:"repair,omitempty"`
	// Instructions, in a run's first step, is the text of the workspace's AGENTS.md.
	Instructions string `json:"guide,omitempty"`
	// Notes, in a run's first step, is its user's notes as the model is shown them.
	Notes string `json:"notes,omitempty"`
	// Checked says that hooks check the run's answer, so that its responses are Withheld.
	Checked bool `json:"checked,omitempty"`
	Claim
	// Agent is what Spec is the hash of. It is not in the log: a recording adds it to the first step.
	Agent *AgentSpec `json:"agent,omitempty"`
}

// Type implements [Data].
func (StepStart) Type() Type { return TypeStepStart }

// Claim records which delivery of a message is making a model or tool call. A worker that
// holds an earlier delivery sees it and stops, so that two never make the same call.
type Claim struct {
	// Delivery is how often JetStream had delivered the message that led to the call.
	Delivery uint64 `json:"delivery"`
	// Holder is unique to that delivery, since a server that crashes may repeat a count.
	Holder string `json:"holder"`
}

// LLMChunk is a piece of the model's answer, published as it streams. Chunks are not part
// of the log, and may be lost: the [LLMResponse] has the whole answer.
type LLMChunk struct {
	// Attempt is the attempt that it belongs to, from 1.
	Attempt int `json:"attempt"`
	// Text and Reasoning continue those of the chunks before it.
	Text      string `json:"text,omitempty"`
	Reasoning string `json:"reasoning,omitempty"`
	// ToolCall continues a tool call that the model is writing.
	ToolCall *ToolCallChunk `json:"tool_call,omitempty"`
}

// Type implements [Data].
func (LLMChunk) Type() Type { return TypeLLMChunk }

// ToolCallChunk is a piece of a tool call, as the model writes it. It is only for showing
// progress: the calls that run are those of the [LLMResponse], which may drop a call that was
// cut short, give one another id, or restore the name of a parameter.
type ToolCallChunk struct {
	// Index tells the calls of one attempt apart. It counts from 0.
	Index int `json:"index"`
	// CallID and Name are in every piece, as far as the provider has sent them.
	CallID string `json:"call_id,omitempty"`
	Name   string `json:"name"`
	// Arguments continues the JSON text of the earlier pieces with this Index.
	Arguments string `json:"arguments"`
}

// LLMRetry is written before another attempt at the step's model call, after a failure
// or a worker's crash. Discard the step's earlier chunks.
type LLMRetry struct {
	// Attempt is the attempt that begins, from 2.
	Attempt int `json:"attempt"`
	// Error is what ended the attempt before it.
	Error string `json:"error"`
	// Model is the "provider/id" of this attempt, which may be a fallback.
	Model string `json:"model"`
	// Failure has the details, unless a [TimerSet] already had them, or no model failed.
	Failure *Failure `json:"failure,omitempty"`
	Claim
}

// Type implements [Data].
func (LLMRetry) Type() Type { return TypeLLMRetry }

// Failure is a model call that failed.
type Failure struct {
	// Model is its "provider/id".
	Model string `json:"model"`
	// Message is the provider's error.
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
	// Repair is set if the conversation may be the cause.
	Repair *Repair `json:"repair,omitempty"`
}

// LLMResponse is the model's whole answer in one step. A provider returns one, and it is
// written before any of its calls runs.
type LLMResponse struct {
	// Text is what the model said. It may be empty if there are calls.
	Text string `json:"text"`
	// Reasoning is as much of the model's thinking as the provider shows.
	Reasoning string `json:"reasoning"`
	// Notes is the part of Reasoning that the model wrote for the user, to introduce its
	// calls. Newer Claude models write there what others write in Text.
	Notes string `json:"notes,omitempty"`
	// ToolCalls is the calls that it asks for, with the arguments as it wrote them.
	ToolCalls []ToolCall `json:"tool_calls"`
	Finish    Finish     `json:"finish"`
	// StopDetails says why an answer is [FinishFiltered], if the provider does.
	StopDetails *StopDetails `json:"stop_details,omitempty"`
	// Usage is that of the attempt which succeeded.
	Usage Usage `json:"usage"`
	// Opaque goes back to the same provider in later requests.
	Opaque *Opaque `json:"opaque,omitempty"`
	// Withheld says that Keel left Text out, because hooks check the run's answer. If this
	// response is that answer, the [HookResult] after it has the text.
	Withheld bool `json:"withheld,omitempty"`
	// Request is the hash of what was sent, by which a run is verified. Keel sets it, so a provider need not.
	Request string `json:"request,omitempty"`
}

// Type implements [Data].
func (LLMResponse) Type() Type { return TypeLLMResponse }

// Message returns the response as it enters the conversation.
func (r LLMResponse) Message() Message {
	return Message{Role: RoleAssistant, Text: r.Text, Reasoning: r.Reasoning, ToolCalls: r.ToolCalls, Opaque: r.Opaque}
}

// Finish is why a model stopped.
type Finish string

// The reasons for a model to stop.
const (
	// FinishStop means that its answer is complete.
	FinishStop Finish = "stop"
	// FinishToolCalls means that it waits for the results of its calls.
	FinishToolCalls Finish = "tool_calls"
	// FinishLength means that a limit on tokens cut its answer short.
	FinishLength Finish = "length"
	// FinishFiltered means that it refused, or that the provider withheld its answer.
	FinishFiltered Finish = "filtered"
)

// StopDetails is a provider's reason for refusing or withholding an answer. Either field may be empty.
type StopDetails struct {
	// Category is the provider's name for the policy, such as "cyber" or "SAFETY".
	Category string `json:"category,omitempty"`
	// Explanation is for people to read.
	Explanation string `json:"explanation,omitempty"`
}

// Explain returns a message followed by the details. With nil details it returns the message.
func (d *StopDetails) Explain(message string) string {
	if d == nil {
		return message
	}
	if d.Category != "" {
		message += " (" + d.Category + ")"
	}
	if d.Explanation != "" {
		message += ": " + d.Explanation
	}
	return message
}

// StepEnd is written once every call of the step has its result, or the step has failed
// or been cancelled. Every [StepStart] has one.
type StepEnd struct {
	// Usage is what the step consumed.
	Usage Usage `json:"usage"`
	// Error is why the step has no response, unless it was cancelled.
	Error *Error `json:"error,omitempty"`
	// Failure is the step's last model call, if it failed and was not tried again.
	Failure *Failure `json:"failure,omitempty"`
	// Partial is the text that had been streamed when a cancel or a failure cut the answer
	// off. It enters the conversation, marked as cut.
	Partial string `json:"partial,omitempty"`
	// PartialUsage is the estimate for a call that a cancel cut off. Usage includes it.
	PartialUsage Usage `json:"partial_usage,omitzero"`
}

// Type implements [Data].
func (StepEnd) Type() Type { return TypeStepEnd }

// Usage is the tokens and money that model calls consumed.
type Usage struct {
	// Input counts the tokens sent, including Cached and CacheWrite.
	Input int `json:"input"`
	// Output counts the tokens generated, including reasoning.
	Output int `json:"output"`
	// Cached is the input that was read from the provider's cache.
	Cached int `json:"cached"`
	// CacheWrite is the input that the provider charged for putting in its cache.
	CacheWrite int `json:"cache_write,omitempty"`
	// Dollars is the cost at the model's [Price], or 0 where that is not known.
	Dollars float64 `json:"dollars,omitempty"`
	// Estimated says that some of this is Keel's estimate from the size of the text,
	// since a provider reported no count.
	Estimated bool `json:"estimated,omitempty"`
	// EstimatedInput is how much of Input is such an estimate.
	EstimatedInput int `json:"estimated_input,omitempty"`
}

// Plus returns the sum of two usages.
func (u Usage) Plus(v Usage) Usage {
	return Usage{
		Input:      u.Input + v.Input,
		Output:     u.Output + v.Output,
		Cached:     u.Cached + v.Cached,
		CacheWrite: u.CacheWrite + v.CacheWrite,
		Dollars:    u.Dollars + v.Dollars,

		Estimated:      u.Estimated || v.Estimated,
		EstimatedInput: u.EstimatedInput + v.EstimatedInput,
	}
}

// SkillIndexed is written before the first step, unless no skill exists.
type SkillIndexed struct {
	// Available is the ids of all the skills that exist.
	Available []string `json:"available"`
	// Enabled is those that the run may use. One that is hidden from the model is among them only
	// if it leads the run, or comes with the one that does.
	Enabled []string `json:"enabled"`
	// Summary is what the system prompt says of them.
	Summary string `json:"summary,omitempty"`
}

// Type implements [Data].
func (SkillIndexed) Type() Type { return TypeSkillIndexed }

// SkillMatched is written before the first step if a skill leads the run.
type SkillMatched struct {
	// ID is the skill's.
	ID string `json:"id"`
	// By is what chose it: "intent" for the words of the prompt, "event" for a trigger, or
	// "manual" for a prompt that names it.
	By string `json:"by"`
	// Tools, unless it is nil, narrows the agent's tools.
	Tools []string `json:"tools,omitzero"`
	// OutputSchema is the skill's JSON Schema for the answer, if it has one.
	OutputSchema json.RawMessage `json:"output_schema,omitempty"`
}

// Type implements [Data].
func (SkillMatched) Type() Type { return TypeSkillMatched }

// SkillLoaded is written when a skill's text is given to the model.
type SkillLoaded struct {
	// ID is the skill's.
	ID string `json:"id"`
	// Bytes is the size of that text.
	Bytes int `json:"bytes"`
	// Text goes in the system prompt, for a matched skill or one that it depends on.
	Text string `json:"text,omitempty"`
	// CallID is the call of load_skill whose result holds the text instead.
	CallID string `json:"call_id,omitempty"`
}

// Type implements [Data].
func (SkillLoaded) Type() Type { return TypeSkillLoaded }
