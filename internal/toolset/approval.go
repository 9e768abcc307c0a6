package toolset

import (
	"context"

	"github.com/keel-agents/keel/tools"
)

// Guarded is a tool with calls that need a person's approval, whatever the agent's permissions say.
type Guarded interface {
	// ApprovalReason returns what the person must be told before the call runs, or ""
	// if it needs no approval. It has no effect, and runs on the tool's host.
	ApprovalReason(ctx context.Context, call tools.Call) string
}
