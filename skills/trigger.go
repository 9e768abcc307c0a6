package skills

import (
	"encoding/json"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/skills/internal/trigger"
)

// TriggerType is the kind of thing that activates a skill.
type TriggerType string

// The types of trigger.
const (
	TriggerEvent    TriggerType = "event"
	TriggerIntent   TriggerType = "intent_match"
	TriggerSchedule TriggerType = "schedule"
	TriggerManual   TriggerType = "manual"
)

// Trigger says what activates a skill. The zero value is no trigger. The tags are its keys in front matter.
type Trigger struct {
	Type TriggerType `json:"type"`
	// Patterns, for an intent, are phrases to find in a prompt.
	Patterns []string `json:"patterns,omitempty"`

	// Event is a NATS subject, perhaps with wildcards.
	Event string `json:"event,omitempty"`
	// Start is where a new trigger begins in an existing stream: new, all, or a time.
	Start string `json:"start,omitempty"`
	// Filter is a CEL condition over data, subject, headers and event.
	Filter string `json:"filter,omitempty"`
	// Batch, unless it is nil, has a burst of events start one run.
	Batch *events.Batching `json:"batch,omitempty"`

	// Cron has five fields, in Timezone or else in UTC.
	Cron     string `json:"cron,omitempty"`
	Timezone string `json:"timezone,omitempty"`

	// Agent is the agent that runs the skill, by default the one named "default".
	Agent string `json:"agent,omitempty"`
	// Session, and the strings in State, are templates over the same variables as Filter.
	Session string          `json:"session,omitempty"`
	State   json.RawMessage `json:"state,omitempty"`
	// Caller is whose the runs are. Its tenant and user are templates too, and an event for which
	// one gives nothing starts no run. It has no role.
	Caller events.Caller `json:"caller,omitzero"`
	// Reply is the subject that gets the run's run.ended.
	Reply string `json:"reply,omitempty"`
	// Notify is the endpoint, under notify in keel.yaml, that gets the run's run.ended.
	Notify string `json:"notify,omitempty"`
	// PerMinute caps the runs that the trigger starts. It delays, and never drops.
	PerMinute int `json:"per_minute,omitempty"`
	// PerCause bounds a chain in which runs trigger further runs: it is how many more runs may follow from
	// those that one cause triggered. It is 64 by default, and at most 10,000.
	PerCause int `json:"per_cause,omitempty"`
}

// check returns what is wrong with a trigger, and the front matter key that is at fault.
func (t Trigger) check() (key string, err error) {
	_, key, err = trigger.Compile(trigger.Spec[TriggerType](t))
	return key, err
}

// CheckWait returns what is wrong with the subject or the filter of a call of wait_for_event. The filter may
// be empty, and has the same variables as a trigger's.
func CheckWait(subject, filter string) error {
	_, err := trigger.CompileWait(subject, filter)
	return err
}

// CheckVoidOn returns what is wrong with the event or the filter of an approval's void_on.
func CheckVoidOn(on events.VoidOn) error {
	_, err := trigger.CompileVoidOn(on)
	return err
}

// CheckWaitOn returns what is wrong with the subject or the filter of an entry of an agent's wait_on.
func CheckWaitOn(entry events.WaitOn) error {
	_, err := trigger.CompileWaitOn(entry)
	return err
}
