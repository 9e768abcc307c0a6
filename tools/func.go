package tools

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// Option changes how a [Func] is run.
type Option func(*events.ToolSpec)

// Idempotent lets the runtime retry a call that a crash interrupted. Without it, the outcome of such a call
// is unknown, and the model is told so.
func Idempotent() Option { return func(s *events.ToolSpec) { s.Idempotent = true } }

// Timeout bounds each call. By default there is no bound.
func Timeout(d time.Duration) Option { return func(s *events.ToolSpec) { s.Timeout = d } }

// Sensitive makes each call wait for a person's approval, unless the agent's
// auto_approve names the tool.
func Sensitive() Option { return func(s *events.ToolSpec) { s.Sensitive = true } }

// Bind sets an argument that the model neither sees nor sets, from a CEL
// expression over state and session, such as "state.customer".
func Bind(argument, expression string) Option {
	return func(s *events.ToolSpec) {
		if s.Bind == nil {
			s.Bind = map[string]string{}
		}
		s.Bind[argument] = expression
	}
}

// OnHost runs the tool only in processes that share the disk of the agent's workspace.
func OnHost() Option { return func(s *events.ToolSpec) { s.OnHost = true } }

// Async makes the tool a long job. It starts the work and returns, and what is later posted to
// [Call.ResultURL] or [Call.ResultSubject] is its result. Its timeout is for all of that, and is a day by default.
func Async() Option { return func(s *events.ToolSpec) { s.Async = true } }

// Client returns a tool that whoever sent the prompt runs. Each call waits for its answer until the
// spec's timeout, which is a day by default.
func Client(spec events.ToolSpec) Tool {
	spec.Client = true
	return clientTool(spec)
}

type clientTool events.ToolSpec

func (t clientTool) Spec() events.ToolSpec { return events.ToolSpec(t) }

// Call is reached only by a run that pinned another tool of this name.
func (t clientTool) Call(context.Context, Call) (Result, error) {
	return Result{}, fmt.Errorf("%w: only the sender of a prompt runs the tool %s", ErrNotBegun, t.Name)
}

// Func makes a tool of a function.
//
// The schema of the arguments is derived from the struct In: a field is required
// unless its json tag says omitempty or omitzero, and its jsonschema tag describes
// it. The model gets a string or a [Result] as it is, and any other Out as JSON.
//
// A number in a field of type any is a float64, as with encoding/json. A whole number
// that a float64 would round, such as a long id, is a [json.Number] there.
//
// Func panics if In has no JSON Schema, as a channel has none.
func Func[In, Out any](name, description string, fn func(context.Context, Call, In) (Out, error), opts ...Option) Tool {
	t := &funcTool[In, Out]{spec: events.ToolSpec{Name: name, Description: description}, fn: fn}
	derived, err := jsonschema.For[In](nil)
	if err == nil {
		t.spec.Parameters, err = json.Marshal(derived)
	}
	if err != nil {
		panic(fmt.Sprintf("tools.Func(%q): %v", name, err))
	}
	for _, opt := range opts {
		opt(&t.spec)
	}
	return t
}

type funcTool[In, Out any] struct {
	spec events.ToolSpec
	fn   func(context.Context, Call, In) (Out, error)
}

func (t *funcTool[In, Out]) Spec() events.ToolSpec { return t.spec }

func (t *funcTool[In, Out]) Call(ctx context.Context, call Call) (Result, error) {
	var in In
	if err := decodeArguments(call.Arguments, &in); err != nil {
		return Result{}, fmt.Errorf("invalid arguments: %w", err)
	}
	out, err := t.fn(ctx, call, in)
	if err != nil {
		return Result{}, err
	}
	switch out := any(out).(type) {
	case Result:
		return out, nil
	case string:
		return Result{Output: out}, nil
	}
	encoded, err := text.JSON(out)
	if err != nil {
		return Result{}, fmt.Errorf("the tool ran, but its result is not JSON: %w", err)
	}
	return Result{Output: string(encoded)}, nil
}
