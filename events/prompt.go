package events

import (
	"encoding/json"

	"github.com/keel-agents/keel/internal/naming"
)

// MaxPromptText bounds a prompt's text, in bytes.
const MaxPromptText = 512 << 10

// DefaultAgent is the agent of a runtime that has no config.
const DefaultAgent = "default"

// Prompt asks an agent for one run.
type Prompt struct {
	// Text may be empty if there are attachments.
	Text string `json:"text"`
	// ID makes the prompt safe to send again: a session runs each id once.
	ID string `json:"id,omitempty"`
	// Session names the conversation. With none, the prompt gets its own.
	Session string `json:"session,omitempty"`
	// Model replaces the agent's model with another that the config names.
	Model string `json:"model,omitempty"`
	PromptOptions
	// TraceParent is the W3C trace that the prompt belongs to. It travels as a
	// header or a CloudEvents attribute.
	TraceParent string `json:"-"`
}

// PromptOptions is what a prompt may set beside its text, and run.started repeats.
type PromptOptions struct {
	// Tools narrows the agent's tools to those that match one of these glob
	// patterns. Nil leaves them all; an empty list leaves none.
	Tools []string `json:"tools,omitzero"`
	// Skills narrows the agent's skills in the same way, and Skill names one to lead the run.
	Skills []string `json:"skills,omitzero"`
	Skill  string   `json:"skill,omitempty"`
	// Trigger is set in a prompt that a skill's trigger made.
	Trigger     *Cause       `json:"trigger,omitempty"`
	Attachments []Attachment `json:"attachments,omitempty"`
	// OutputSchema is a JSON Schema for the answer. It replaces the agent's.
	OutputSchema json.RawMessage `json:"output_schema,omitempty"`
	// Sections sets named parts of the session's system prompt. Nil removes one.
	Sections map[string]*string `json:"sections,omitempty"`
	// State is a JSON merge patch on the session's state, which tools see and
	// the model does not.
	State json.RawMessage `json:"state,omitempty"`
}

// RefOf returns the run that a prompt with this id starts. Anyone can work it
// out, and a repeated prompt leads to the same run.
func RefOf(agent, session, promptID string) Ref {
	if session == "" {
		session = naming.Unnamed(promptID)
	}
	return Ref{Agent: agent, Session: session, Run: "r_" + naming.Digest(agent, session, promptID)}
}
