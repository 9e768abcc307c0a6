package events

// Limits on what a run may add to its log and its session. Sizes are in bytes.
const (
	// MaxContent bounds a model's answer, and the attachments of a tool's result.
	MaxContent = 32 << 20
	// MaxCalls bounds the tool calls of one step.
	MaxCalls = 500
	// MaxState bounds a session's state, as compact JSON.
	MaxState = 1 << 20
)
