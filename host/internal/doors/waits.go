package doors

import (
	"encoding/json"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
)

// AskUser is the built-in tool that asks a question, and the name under which a client gets any question.
const AskUser = "ask_user"

// Wait is a call that waits for a person or for the caller. It may be a sub-agent's.
type Wait struct {
	Call
	Kind WaitKind
	// Question, Options and Schema are those of an [events.Question].
	Question string
	Options  []string
	Schema   json.RawMessage
	// Self and Reason are those of an [events.ApprovalRequested].
	Self   bool
	Reason string
	// Expires is zero if it waits for ever.
	Expires time.Time
}

// WaitKind is what a [Wait] waits for.
type WaitKind int

// The kinds of [Wait].
const (
	Approval WaitKind = iota + 1
	Question
	ClientTool
	// outside is a time, an event or a long job. No client can answer those, so only [Await] reports them.
	outside
)

// Asking returns a question as text, with its options in a list.
func (w Wait) Asking() string {
	return strings.Join(append([]string{w.Question}, w.Options...), "\n- ")
}

// MayAnswer reports whether a caller's role lets it answer a wait. It only decides what a door
// offers: [Settle] makes the check that counts.
func (w Wait) MayAnswer(c *auth.Client) bool {
	switch w.Kind {
	case ClientTool:
		return c.May(auth.Converse)
	case Approval:
		return c.May(auth.Answer) && (w.Self || c.Caller().Role != events.CallerUser)
	default:
		return c.May(auth.Answer)
	}
}

// AsCall returns the call that a client makes to answer a wait, which is not an approval.
func (w Wait) AsCall() (name string, arguments json.RawMessage) {
	if w.Kind == ClientTool {
		return w.Name, w.Arguments
	}
	arguments, _ = json.Marshal(events.Question{Text: w.Question, Options: w.Options, Schema: w.Schema}) // It came from JSON.
	return AskUser, arguments
}

// WaitData tells a program what a run waits for, in a protocol that has no shape of its own for that.
type WaitData struct {
	ID        string          `json:"id"`
	Kind      string          `json:"kind"`
	Tool      string          `json:"tool"`
	Arguments json.RawMessage `json:"arguments,omitempty"`
	Question  string          `json:"question,omitempty"`
	Options   []string        `json:"options,omitempty"`
	Schema    json.RawMessage `json:"schema,omitempty"`
}

// Data returns the wait for a program.
func (w Wait) Data() WaitData {
	kind := [...]string{Approval: "approval", Question: "question", ClientTool: "client_tool"}[w.Kind]
	return WaitData{ID: w.ID, Kind: kind, Tool: w.Name, Arguments: w.Arguments, Question: w.Question, Options: w.Options, Schema: w.Schema}
}
