package events

import "encoding/json"

// VoidOn names the events that withdraw an approval, from the request for it until the tool starts.
// The yaml tags are its keys in keel.yaml.
type VoidOn struct {
	// Event is a NATS subject, perhaps with wildcards.
	Event string `json:"event" yaml:"event"`
	// Filter is a CEL condition over data, subject, headers, event, args, caller, state and session.
	// If it is empty, or cannot be evaluated, any event on the subject withdraws the approval.
	Filter string `json:"filter,omitempty" yaml:"filter"`
}

// VoidCondition is the void_on of each rule that holds a call, with the values of the run that their filters read.
type VoidCondition struct {
	Events []VoidOn `json:"events"`
	// Variables has args, caller and session, and the state if a filter mentions it.
	Variables map[string]json.RawMessage `json:"variables"`
}

// Correction is the arguments with which a person approved a call, in place of the model's.
type Correction struct {
	// Arguments is what the person gave, less any that are bound. The model is told these.
	Arguments json.RawMessage `json:"arguments"`
	// Final is exactly what the tool gets, after middleware and binding.
	Final json.RawMessage `json:"final,omitempty"`
	// VoidOn is what withdraws the corrected call, beside what would have withdrawn the original.
	VoidOn *VoidCondition `json:"void_on,omitempty"`
}
