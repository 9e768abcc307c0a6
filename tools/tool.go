// Package tools is the interface to what an agent can do, and a registry of it.
// [Func] makes a tool of a Go function; the other kinds are in subpackages.
package tools

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/keel-agents/keel/events"
)

// ErrNotBegun, wrapped in a tool's error, says that the call had no effect. A
// timeout then counts as an error, and not as an unknown outcome.
var ErrNotBegun = errors.New("the call did not begin")

// Tool is something that a model can call. It must be safe for concurrent use.
type Tool interface {
	Spec() events.ToolSpec
	// Call runs the tool, and returns text for the model. An error is shown to
	// the model too. The context ends at the tool's timeout, or on a cancel.
	Call(ctx context.Context, call Call) (string, error)
}

// Call is one use of a tool.
type Call struct {
	events.Ref
	// ID is unique in the run.
	ID string
	// Arguments is a JSON object that is valid against the tool's schema.
	Arguments json.RawMessage
	// State is the session's state, a JSON object, or nil if it has none.
	State json.RawMessage
	// Workspace is the agent's folder.
	Workspace string
	// MaxOutput is how many bytes of the result the model is shown.
	MaxOutput int
}

// IdempotencyKey is the same on every try of one call, and differs between calls.
func (c Call) IdempotencyKey() string { return c.Run + ":" + c.ID }
