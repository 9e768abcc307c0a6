package events

import "encoding/json"

// Origin is the run that a fork or a retry takes up, and what it keeps of it.
type Origin struct {
	Kind OriginKind `json:"kind"`
	Run  string     `json:"run"`
	// Step is the step of that run whose place this run's first step takes.
	Step int `json:"step"`
	// Key is the id that the request for a fork had, if any. It tells a repeat of that request from another.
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
	// Turn is the turn of the session that a retry takes the place of.
	Turn string `json:"turn,omitempty"`
}

// OriginKind is how a run takes up another.
type OriginKind string

// The kinds of [Origin].
const (
	OriginFork  OriginKind = "fork"
	OriginRetry OriginKind = "retry"
)

// FileUse says that a tool read or wrote a file, or removed it.
type FileUse struct {
	Path string `json:"path"`
	Gone bool   `json:"gone,omitempty"`
}
