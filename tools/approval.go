package tools

import (
	"context"

	"github.com/keel-agents/keel/events"
)

// Guarded is a tool with calls that need a person's approval, whatever the agent's permissions say.
type Guarded interface {
	// ApprovalReason returns what the person must be told before the call runs, or ""
	// if it needs no approval. It has no effect, and runs on the tool's host. It is asked
	// again just before the call, which runs only if the person was told those very words.
	ApprovalReason(ctx context.Context, call Call) string
}

// Specs describes the tools, sorted by name, and marks those that are [Guarded].
func (r *Registry) Specs() []events.ToolSpec {
	var specs []events.ToolSpec
	for _, tool := range r.All() {
		spec := tool.Spec()
		_, spec.Guarded = tool.(Guarded)
		specs = append(specs, spec)
	}
	return specs
}
