package events

import (
	"encoding/json"
)

// View is a session as a run finds it at its start.
type View struct {
	Standing
	// Messages is the turns that are in view, each whole.
	Messages []Message `json:"messages,omitempty"`
	// Hidden is how many messages at the front a compaction took out of view.
	Hidden int `json:"hidden,omitempty"`
	// Damaged says that a turn was missing when the view was read. It is not stored.
	Damaged bool `json:"-"`
}

// Standing is a session's data apart from its messages: what it carries from one turn to the next.
type Standing struct {
	// Sections is the named parts of the system prompt that prompts have set.
	Sections map[string]string `json:"sections,omitempty"`
	// State is the JSON object that tools see and the model does not.
	State json.RawMessage `json:"state,omitempty"`
	// Plan is the list that the todo tool keeps.
	Plan []PlanItem `json:"plan,omitempty"`
	// Files is the paths that the session has read or written, the latest last.
	Files []string `json:"files,omitempty"`
	// Recap is from the latest compaction.
	Recap Recap `json:"recap,omitzero"`
	// Tokens is the size of the conversation in view, from what the provider last
	// counted. It is 0 if that is not known.
	Tokens int `json:"tokens,omitempty"`
	// Learned is what repairs of refused requests have shown, by model.
	Learned []Learned `json:"learned,omitempty"`
	// Turns counts the turns so far.
	Turns int `json:"turns,omitempty"`
}

// Message is one entry of a conversation, in a form that suits every provider.
// An assistant message with calls is followed by one tool message for each, in
// the order of the calls.
type Message struct {
	Role Role `json:"role"`
	// Text is the prompt, the answer or the tool's output.
	Text string `json:"text,omitempty"`

	// Attachments and Internal belong to a user message. An internal one is from
	// Keel: it asks for a repair, or carries the images that tools returned.
	Attachments []Attachment `json:"attachments,omitempty"`
	Internal    bool         `json:"internal,omitempty"`
	// Steering marks a user message that is a later prompt, which joined the turn under way.
	Steering bool `json:"steering,omitempty"`

	// Reasoning, ToolCalls, Opaque and Cut belong to an assistant message. A cut
	// one did not reach its end, because of a cancel, a failure or the output limit.
	Reasoning string     `json:"reasoning,omitempty"`
	ToolCalls []ToolCall `json:"tool_calls,omitempty"`
	Opaque    *Opaque    `json:"opaque,omitempty"`
	Cut       bool       `json:"cut,omitempty"`

	// CallID, Name and Failed belong to a tool message, whose Text is the output.
	CallID string `json:"call_id,omitempty"`
	Name   string `json:"name,omitempty"`
	Failed bool   `json:"failed,omitempty"`
	// Status tells people how a Failed call ended, since one whose outcome is unknown may have had its
	// effect. It is empty in a prompt's history, and in what earlier versions stored.
	Status ToolStatus `json:"status,omitempty"`
}

// IsPrompt reports whether the message begins a turn.
func (m Message) IsPrompt() bool { return m.Role == RoleUser && !m.Internal && !m.Steering }

// Size is how many bytes of text the message has, calls included and attachments not.
func (m Message) Size() int {
	size := len(m.Text) + len(m.Reasoning) + len(m.CallID)
	for _, c := range m.ToolCalls {
		size += len(c.CallID) + len(c.Name) + len(c.Arguments) + len(c.RawArguments)
	}
	return size
}

// Role is who a message is from.
type Role string

// The roles in a conversation.
const (
	RoleUser      Role = "user"
	RoleAssistant Role = "assistant"
	RoleTool      Role = "tool"
)

// Attachment is a file that is sent with a prompt, or returned by a tool.
type Attachment struct {
	// Name is shown to the model, and may be empty.
	Name string `json:"name,omitempty"`
	// MediaType is such as "image/png". [ParsePrompt] detects one that is missing.
	MediaType string `json:"media_type,omitempty"`
	// Data is the file's bytes, which are base64 in JSON.
	Data []byte `json:"data"`
}

// Opaque is the part of an answer that only its provider understands, such as
// signed or encrypted reasoning. It goes back unchanged, and to no one else.
type Opaque struct {
	// Origin identifies the service and model that made it. It holds no secret.
	Origin string `json:"origin"`
	// Data is in the provider's own format.
	Data json.RawMessage `json:"data"`
}

// ContextCompacted is written when the conversation has grown past the limits of its agent's
// [Memory]. From then on, the model sees the Recap in place of the older messages. Nothing
// is deleted.
type ContextCompacted struct {
	// Strategy is the one that was used.
	Strategy Strategy `json:"strategy"`
	Recap
	// Kept is how many of the latest messages stay in view. If they begin in the
	// middle of a turn, so does that turn's prompt.
	Kept int `json:"kept"`
	// Usage and Request are those of the model call that wrote the summary, if one did.
	Usage   Usage  `json:"usage,omitzero"`
	Request string `json:"request,omitempty"`
	// Model is the "provider/id" that wrote it, if that is not the step's own.
	Model string `json:"model,omitempty"`
}

// Type implements [Data].
func (ContextCompacted) Type() Type { return TypeContextCompacted }

// Recap is what the model is told in place of the messages that it no longer sees.
type Recap struct {
	// Summary is what the model wrote of those messages, if it was asked to.
	Summary string `json:"summary"`
	// Files and Plan are the session's, as of the compaction.
	Files []string   `json:"files,omitempty"`
	Plan  []PlanItem `json:"plan,omitempty"`
	// Skills is the ids of those that the model had loaded in the hidden messages.
	Skills []string `json:"skills,omitempty"`
}

// Memory is how an agent keeps a long session within its model's window. The
// yaml tags are its keys in keel.yaml.
type Memory struct {
	// Strategy is [Summarize] by default.
	Strategy Strategy `json:"strategy" yaml:"strategy"`
	// Threshold is the share of the window at which to compact. It is 0.8 by default.
	Threshold float64 `json:"threshold" yaml:"threshold"`
	// KeepMessages is how many of the latest messages [Summarize] leaves as they
	// are, if they fit. It is 5 by default.
	KeepMessages int `json:"keep_messages" yaml:"keep_messages"`
	// MaxMessages, unless it is 0, also compacts a conversation that has more.
	MaxMessages int `json:"max_messages,omitempty" yaml:"max_messages"`
	// Model writes the summaries and handoffs. By default the agent's own model does.
	Model string `json:"model,omitempty" yaml:"model"`
	// Notes gives the agent the tools remember and forget, and shows each run its user's notes.
	Notes bool `json:"notes,omitempty" yaml:"notes"`
}

// Strategy is a way to compact a conversation.
type Strategy string

// The strategies.
const (
	// Summarize has the model sum up all but the latest messages.
	Summarize Strategy = "summarize"
	// Trim drops the oldest turns, and calls no model.
	Trim Strategy = "trim"
	// Handoff has the model write a handover document, and goes on with only that
	// and what it has yet to answer.
	Handoff Strategy = "handoff"
)

// Limits on what a run may add to its log and its session. Sizes are in bytes.
const (
	// MaxContent bounds a model's answer, and the attachments of a tool's result.
	MaxContent = 32 << 20
	// MaxPartial bounds what is kept of an answer that was cut off.
	MaxPartial = 1 << 20
	// MaxCalls bounds the tool calls of one step.
	MaxCalls = 500
	// MaxState bounds a session's state, as compact JSON.
	MaxState = 1 << 20
)
