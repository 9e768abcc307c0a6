package events

import (
	"encoding/json"
	"time"
)

// MaxTriggerDepth is how many runs may trigger each other in a chain.
const MaxTriggerDepth = 8

// Cause is the event, or the tick of a schedule, that a trigger made a prompt of.
type Cause struct {
	// EventID is the causationid of the reply.
	EventID string `json:"event_id"`
	Subject string `json:"subject,omitempty"`
	// Reply is the subject that gets the run's run.ended.
	Reply string `json:"reply,omitempty"`
	// Depth is 1 for an outside event, and one more than its run's for one of Keel's own.
	Depth int `json:"depth"`
	// Chain is the same in all the runs that follow from one outside event, tick or prompt.
	Chain string `json:"chain,omitempty"`
	// Time is when the event was stored. The run's waits take the events after it.
	Time time.Time `json:"time,omitzero"`
}

// SkillIndexed lists, by id, the skills that exist and those that the run may use.
type SkillIndexed struct {
	Available []string `json:"available"`
	Enabled   []string `json:"enabled"`
	// Summary is what the system prompt says of them.
	Summary string `json:"summary,omitempty"`
}

// SkillMatched says that a skill leads the run.
type SkillMatched struct {
	ID string `json:"id"`
	// By is intent, event or manual.
	By string `json:"by"`
	// Tools, unless it is nil, narrows the agent's tools.
	Tools        []string        `json:"tools,omitzero"`
	OutputSchema json.RawMessage `json:"output_schema,omitempty"`
}

// SkillLoaded says that a skill's text was given to the model.
type SkillLoaded struct {
	ID    string `json:"id"`
	Bytes int    `json:"bytes"`
	// Text goes in the system prompt, for a matched skill or one that it depends on.
	Text string `json:"text,omitempty"`
	// CallID is the call of load_skill whose result holds the text instead.
	CallID string `json:"call_id,omitempty"`
}
