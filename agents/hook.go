package agents

import (
	"context"

	"github.com/keel-agents/keel/events"
)

// Hook is called around each run that a prompt starts. A run moves between
// processes and outlives them, so either function may be called more than once,
// and not in the same process as the other. Either may be nil.
//
// A sub-agent's run is a tool call, and passes through tool middleware instead.
type Hook struct {
	// Before may change the prompt, but for its id and session, before anything of
	// it is in the run's log. An error refuses it: the run ends with that error.
	// A fork or a retry keeps the prompt that its run had, so there only an error counts.
	Before func(ctx context.Context, run events.Ref, prompt *events.Prompt) error
	// After is called once the run has ended, however it did.
	After func(ctx context.Context, run events.Ref, ended events.RunEnded)
}
