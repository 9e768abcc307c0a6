package events

import "time"

// RunSteered is written when a run takes in a later prompt of its session, because its agent has
// when_busy: steer. It comes between two steps, and the next model call has the prompt.
//
// The prompt keeps a run of its own, which takes no step and ends as this one does: see [RunStarted.Joined].
type RunSteered struct {
	// Run is the prompt's own run.
	Run string `json:"run"`
	// Input and Attachments are what the model is given.
	Input       string       `json:"input"`
	Attachments []Attachment `json:"attachments,omitempty"`

	// The rest is as in that run's [RunStarted], which is made from this event.
	PromptID    string            `json:"prompt_id"`
	PromptSeq   uint64            `json:"prompt_seq,omitempty"`
	PromptTime  time.Time         `json:"prompt_time,omitzero"`
	Labels      map[string]string `json:"labels,omitempty"`
	Trigger     *Cause            `json:"trigger,omitempty"`
	Reply       string            `json:"reply,omitempty"`
	TraceParent string            `json:"traceparent,omitempty"`
}

// Type implements [Data].
func (RunSteered) Type() Type { return TypeRunSteered }

// Message returns the prompt as it enters the conversation.
func (s RunSteered) Message() Message {
	return Message{Role: RoleUser, Text: s.Input, Attachments: s.Attachments, Steering: true}
}
