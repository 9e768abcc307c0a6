package events

import (
	"bytes"
	"encoding/json"

	"github.com/keel-agents/keel/internal/text"
)

// Role is who a message is from.
type Role string

// The roles in a conversation.
const (
	RoleUser      Role = "user"
	RoleAssistant Role = "assistant"
	RoleTool      Role = "tool"
)

// Message is one entry of a conversation, in a form that suits every provider.
// An assistant message with calls is followed by one tool message for each, in
// the order of the calls.
type Message struct {
	Role Role   `json:"role"`
	Text string `json:"text,omitempty"`

	// Attachments and Internal belong to a user message. An internal one is from
	// Keel: it asks for a repair, or carries the images that tools returned.
	Attachments []Attachment `json:"attachments,omitempty"`
	Internal    bool         `json:"internal,omitempty"`

	// Reasoning, ToolCalls and Opaque belong to an assistant message.
	Reasoning string     `json:"reasoning,omitempty"`
	ToolCalls []ToolCall `json:"tool_calls,omitempty"`
	Opaque    *Opaque    `json:"opaque,omitempty"`

	// CallID, Name and Failed belong to a tool message, whose Text is the output.
	CallID string `json:"call_id,omitempty"`
	Name   string `json:"name,omitempty"`
	Failed bool   `json:"failed,omitempty"`
}

// IsPrompt reports whether the message begins a turn.
func (m Message) IsPrompt() bool { return m.Role == RoleUser && !m.Internal }

// Size is how many bytes of text the message has, calls included and attachments not.
func (m Message) Size() int {
	size := len(m.Text) + len(m.Reasoning) + len(m.CallID)
	for _, c := range m.ToolCalls {
		size += len(c.CallID) + len(c.Name) + len(c.Arguments) + len(c.RawArguments)
	}
	return size
}

// Attachment is a file sent with a prompt.
type Attachment struct {
	Name      string `json:"name,omitempty"`
	MediaType string `json:"media_type,omitempty"`
	// Data is base64 in JSON.
	Data []byte `json:"data"`
}

// Opaque is the part of an answer that only its provider understands, such as
// signed or encrypted reasoning. It goes back unchanged, and to no one else.
type Opaque struct {
	// Origin identifies the service and model that made it. It holds no secret.
	Origin string          `json:"origin"`
	Data   json.RawMessage `json:"data"`
}

// Message returns the response as it enters the conversation.
func (r LLMResponse) Message() Message {
	return Message{Role: RoleAssistant, Text: r.Text, Reasoning: r.Reasoning, ToolCalls: r.ToolCalls, Opaque: r.Opaque}
}

// Message returns the result as it enters the conversation.
func (r ToolResult) Message() Message {
	return Message{Role: RoleTool, Text: r.Output, CallID: r.CallID, Name: r.Name, Failed: r.Status != ToolOK}
}

// NewToolCall makes a call from the argument text that a model wrote. Nothing
// counts as an empty object; any other text that is no object goes in RawArguments.
func NewToolCall(id, name, arguments string) ToolCall {
	call := ToolCall{CallID: id, Name: name, Arguments: json.RawMessage("{}")}
	written := bytes.ToValidUTF8(bytes.TrimSpace([]byte(arguments)), []byte("\uFFFD"))
	var object bytes.Buffer
	switch {
	case len(written) == 0 || string(written) == "null":
	case written[0] == '{' && !text.TooDeep(written) && json.Compact(&object, written) == nil:
		call.Arguments = object.Bytes()
	default:
		call.RawArguments = arguments
	}
	return call
}
