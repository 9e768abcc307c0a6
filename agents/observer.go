package agents

import (
	"context"
	"time"

	"github.com/keel-agents/keel/events"
)

// Observer measures a worker's runs. It must be quick, and safe for concurrent use.
type Observer interface {
	// Stored is told of each event that this worker appended. Appends are guarded,
	// so no other worker's observer is told of the same one.
	Stored(Progress)
	// Enter returns the context for a model or tool call of the run that began with
	// first, and the traceparent to pass on.
	Enter(ctx context.Context, first events.Event, work Work) (context.Context, string)
}

// Work names a model or tool call in its run, alike in every process.
type Work struct {
	// Attempt is the number of the event that began a model call.
	Attempt int
	// Call is a tool call's id.
	Call string
}

// Progress is an event, and what the log says of all that it brings to an end.
type Progress struct {
	Event, First events.Event
	// Known says that the run's agent is in a config, and is not only a name in a prompt.
	Known bool
	// Attempt is the model call that the event ends, if any.
	Attempt *Attempt
	// StepBegan and Calls are set for step.end.
	StepBegan time.Time
	Calls     []SettledCall
}

// Attempt is one call to a model.
type Attempt struct {
	Work
	Model string
	Began time.Time
	// Fault is empty if the model answered. Otherwise it is a provider's fault, or
	// "failed", "cancelled" or "interrupted".
	Fault   string
	Message string
	Usage   events.Usage
}

// SettledCall is a tool call that has its result.
type SettledCall struct {
	events.ToolCall
	CallTimes
	// Known says that the agent has a tool of that name, which a model may have made up.
	Known    bool
	Approval *events.ApprovalResolved
	Result   events.ToolResult
}

// CallTimes is when a call's events were stored. One that it never had is zero.
type CallTimes struct {
	Asked, Answered, Released, Ended time.Time
}
