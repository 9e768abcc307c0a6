package events

import (
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/keel-agents/keel/internal/text"
)

// AnswerRequested is written when a call that has been dispatched waits for an answer from outside
// the run. The call holds no worker until the [AnswerGiven], as one that waits for approval holds none.
type AnswerRequested struct {
	// CallID and Name are those of the [ToolCall].
	CallID string `json:"call_id"`
	Name   string `json:"name"`
	// Kind says who is to answer, and with what.
	Kind AnswerKind `json:"kind"`
	// Arguments, for [KindClient] and [KindJob], is what the tool is to run with.
	Arguments json.RawMessage `json:"arguments,omitempty"`
	// Question is set for [KindQuestion].
	Question
	// Expires is when the call ends as [ToolUnknown] if no answer has come. If it is zero, it waits for ever.
	Expires time.Time `json:"expires,omitzero"`

	// Resume is what a tool that asked a question needs to go on. It means nothing to anyone else.
	Resume string `json:"resume,omitempty"`
	// Held says that the tool asked while it was running, and so is lost if its process dies.
	Held bool `json:"held,omitempty"`
}

// Type implements [Data].
func (AnswerRequested) Type() Type { return TypeAnswerRequested }

// AnswerKind is what a call waits for. Later versions may add to these.
type AnswerKind string

// The kinds of [AnswerRequested].
const (
	// KindQuestion waits for a person to answer a question, from ask_user or from a tool.
	KindQuestion AnswerKind = "question"
	// KindClient waits for whoever sent the prompt to run the tool, and to give its result.
	KindClient AnswerKind = "client"
	// KindJob waits for a long job to post its result.
	KindJob AnswerKind = "job"
)

// Check returns an error unless the kind is one that this version has, or empty.
func (k AnswerKind) Check() error {
	if !slices.Contains([]AnswerKind{"", KindQuestion, KindClient, KindJob}, k) {
		return fmt.Errorf("is question, client or job, and not %q", text.Line(string(k), 40))
	}
	return nil
}

// Question is what a person is asked.
type Question struct {
	// Text is the question itself.
	Text string `json:"question,omitempty"`
	// Options is answers to offer. The person may give another, unless Schema forbids it.
	Options []string `json:"options,omitempty"`
	// Schema, if set, is a JSON Schema of an object that the answer must be. If the object has
	// one property, the answer may be just that property's value.
	Schema json.RawMessage `json:"schema,omitempty"`
}

// AnswerGiven is written for the first answer to an [AnswerRequested], or to a long job that has
// begun. Later answers are refused. The answer becomes the call's [ToolResult], unless it is to a
// question that the tool itself asked: then the tool goes on.
type AnswerGiven struct {
	// CallID is the call that waited.
	CallID string `json:"call_id"`
	// Kind is that of the request.
	Kind AnswerKind `json:"kind"`
	// Output is the answer, cut to the agent's max_tool_output.
	Output string `json:"output"`
	// Error, if set, says why there is no answer: the tool failed, or the person declined.
	Error string `json:"error,omitempty"`
	// By, Caller and Request are as in [ApprovalResolved].
	By      string `json:"by,omitempty"`
	Caller  Caller `json:"caller,omitzero"`
	Request string `json:"request,omitempty"`
}

// Type implements [Data].
func (AnswerGiven) Type() Type { return TypeAnswerGiven }

// MaxAnswer bounds the bytes of an answer's output and error together.
const MaxAnswer = 512 << 10

// ClientTool is a tool that a prompt brings, and that its sender runs. A call to it waits with [KindClient].
type ClientTool struct {
	// Name may not be that of any other tool.
	Name        string `json:"name"`
	Description string `json:"description,omitempty"`
	// Parameters is the JSON Schema of the arguments, whose root is an object. By default there are none.
	Parameters json.RawMessage `json:"parameters,omitempty"`
}

// The limits of a prompt's client tools: how many there are, and the bytes of them all.
const (
	maxClientTools     = 128
	maxClientToolBytes = 256 << 10
)

// checkClientTools checks what needs no agent. The loop checks their names and schemas.
func checkClientTools(all []ClientTool) error {
	size := 0
	for _, tool := range all {
		size += len(tool.Name) + len(tool.Description) + len(tool.Parameters)
		if text.TooDeep(tool.Parameters) {
			return fmt.Errorf(`the parameters of a tool in the prompt's "client_tools" may nest %d deep`, text.MaxDepth)
		}
	}
	if len(all) > maxClientTools || size > maxClientToolBytes {
		return fmt.Errorf(`the prompt's "client_tools" has %d tools in %d bytes, and the limits are %d and %d KiB`,
			len(all), size, maxClientTools, maxClientToolBytes>>10)
	}
	return nil
}
