package events

import "encoding/json"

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

// Recap is what the model is told in place of the messages that it no longer sees.
type Recap struct {
	Summary string `json:"summary"`
	// Files and Plan are the session's, as they stood at the compaction.
	Files []string   `json:"files,omitempty"`
	Plan  []PlanItem `json:"plan,omitempty"`
	// Skills is those that the model had loaded in the hidden messages.
	Skills []string `json:"skills,omitempty"`
}

// ContextCompacted moves where the model's view of the conversation starts. It deletes nothing.
type ContextCompacted struct {
	Strategy Strategy `json:"strategy"`
	Recap
	// Kept is how many of the latest messages stay in view. If they begin in the
	// middle of a turn, so does that turn's prompt.
	Kept int `json:"kept"`
	// Usage and Request are those of the model call that wrote the summary, if one did.
	Usage   Usage  `json:"usage,omitzero"`
	Request string `json:"request,omitempty"`
}

// Standing is all that a session carries from one turn to the next, but for its messages.
type Standing struct {
	Sections map[string]string `json:"sections,omitempty"`
	State    json.RawMessage   `json:"state,omitempty"`
	Plan     []PlanItem        `json:"plan,omitempty"`
	// Files is those that the session has read or written, the latest last.
	Files []string `json:"files,omitempty"`
	// Recap is from the latest compaction.
	Recap Recap `json:"recap,omitzero"`
	// Tokens is the size of the conversation in view, from what the provider last
	// counted. It is 0 if that is not known.
	Tokens int `json:"tokens,omitempty"`
	// Turns counts the turns so far.
	Turns int `json:"turns,omitempty"`
}

// View is a session as a run finds it.
type View struct {
	Standing
	// Messages is the turns that are in view, each whole.
	Messages []Message `json:"messages,omitempty"`
	// Hidden is how many messages at the front a compaction took out of view.
	Hidden int `json:"hidden,omitempty"`
}
