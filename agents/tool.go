package agents

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
)

// toolGrace is how long a tool has to return after its context ends.
const toolGrace = 250 * time.Millisecond

var errTimedOut = errors.New("it timed out")

// onToolCall returns the handler that runs a tool's calls.
func (w *Worker) onToolCall(tool tools.Tool) bus.Handler {
	return func(taking context.Context, d bus.Delivery) error {
		r, rec, err := w.receive(d)
		if err != nil {
			return err
		}
		s, err := r.read(w.life)
		if err != nil {
			return err
		}
		agent, err := w.pins.load(w.life, s.spec)
		if err != nil {
			return err
		}
		released, _ := rec.Event.Data.(events.ToolCall)
		spec, _ := agent.tool(released.Name)
		if spec.OnHost && agent.Host != w.config.Host && s.ended == nil {
			r.distrust() // So that the next delivery learns of a cancel.
			return bus.ErrElsewhere
		}
		before, err := w.latestTurn(&s)
		if err != nil {
			return err
		}
		return w.runCall(taking, r, d, tool, spec, tools.Call{
			Ref: s.first.Ref, ID: released.CallID, Arguments: released.Arguments,
			State: s.sessionState(before), Workspace: agent.Workspace, Spec: agent.AgentSpec,
		})
	}
}

func (w *Worker) runCall(taking context.Context, r *run, d bus.Delivery, tool tools.Tool, spec events.ToolSpec, args tools.Call) error {
	if err := taking.Err(); err != nil {
		return err
	}
	// A call that cannot be made again outlives the order to stop.
	parent := w.life
	if spec.Idempotent {
		parent = taking
	}
	calling, done := w.calls.begin(parent, r.id)
	defer done()
	if spec.Idempotent {
		r.distrust() // No guarded tool.start will reveal a result that is stored already.
	}

	in := callInput{id: args.ID, idempotent: spec.Idempotent, claim: claimOf(d)}
	for {
		next, _, err := w.insist(taking, r, func(s *state, _ time.Time) decision { return s.decideCall(in) })
		switch next := next.(type) {
		case callTool:
			if in.result, err = w.callTool(calling, tool, spec, next.call, args); err != nil {
				return err
			}
		case yield:
			return bus.ErrSuperseded
		default:
			return err
		}
	}
}

// callTool runs a tool once. Its error is the worker's; the tool's is in the result.
func (w *Worker) callTool(ctx context.Context, tool tools.Tool, spec events.ToolSpec, c call, args tools.Call) (*events.ToolResult, error) {
	if spec.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, spec.Timeout, fmt.Errorf("%w after %s", errTimedOut, spec.Timeout))
		defer cancel()
	}
	output, err := w.invoke(ctx, tool, args)

	var result events.ToolResult
	switch cause := context.Cause(ctx); {
	case err == nil:
		result = c.ends(events.ToolOK, output.Output)
	case cause != nil && !errors.Is(cause, errTimedOut) && !errors.Is(cause, errCancelled):
		return nil, cause
	case cause == nil, errors.Is(err, tools.ErrNotBegun):
		result = c.ends(events.ToolError, err.Error())
	default:
		result = c.interrupted(cause.Error())
		return &result, nil
	}
	result.Output = text.Cut(strings.ToValidUTF8(result.Output, "\uFFFD"), args.Spec.MaxToolOutput)
	return &result, nil
}

// invoke returns soon after ctx ends, even if the tool does not.
func (w *Worker) invoke(ctx context.Context, tool tools.Tool, args tools.Call) (tools.Result, error) {
	var output tools.Result
	returned := make(chan error, 1)
	go func() {
		err := errors.New("the tool exited its goroutine")
		defer func() { returned <- err }()
		defer w.survive("tool", &err)
		output, err = tool.Call(ctx, args)
	}()
	select {
	case err := <-returned:
		return output, err
	case <-ctx.Done():
	}
	select {
	case err := <-returned:
		return output, err
	case <-time.After(toolGrace):
		return tools.Result{}, ctx.Err()
	}
}
