package agents

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
)

// toolGrace is how long a tool has to return after its context ends.
const toolGrace = 250 * time.Millisecond

var errTimedOut = errors.New("it timed out")

// callTool runs a tool once. Its error is the worker's; the tool's is in the result.
func (w *Worker) callTool(ctx context.Context, job *toolJob, c call) (*events.ToolResult, error) {
	ctx = inChain(ctx, job.first)
	if limit := job.spec.Timeout; limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, limit, fmt.Errorf("%w after %s", errTimedOut, limit))
		defer cancel()
	}
	began := time.Now()
	returned, err := w.invoke(ctx, job)

	var result events.ToolResult
	switch cause := context.Cause(ctx); {
	case err == nil:
		result = c.ends(events.ToolOK, returned.Output)
		result.Attachments, result.State = returned.Attachments, returned.State
	case cause != nil && !errors.Is(cause, errTimedOut) && !errors.Is(cause, errCancelled) && !errors.Is(cause, errCutOff):
		return nil, cause
	case cause != nil && !errors.Is(err, tools.ErrNotBegun):
		result = c.interrupted(cause.Error())
	case errors.Is(err, tools.ErrOutcomeUnknown):
		result = c.interrupted(err.Error())
	default:
		result = c.ends(events.ToolError, err.Error())
	}
	result.Output, result.Took = text.Cut(strings.ToValidUTF8(result.Output, "\uFFFD"), job.agent.MaxToolOutput), time.Since(began)
	return &result, nil
}

// invoke returns soon after ctx ends, even if the tool does not.
func (w *Worker) invoke(ctx context.Context, job *toolJob) (tools.Result, error) {
	var result tools.Result
	returned := make(chan error, 1)
	go func() {
		err := errors.New("the tool exited its goroutine")
		defer func() { returned <- err }()
		defer w.survive("tool", &err)
		result, err = w.throughMiddleware(ctx, job)
	}()
	select {
	case err := <-returned:
		return result, err
	case <-ctx.Done():
	}
	select {
	case err := <-returned:
		return result, err
	case <-time.After(toolGrace):
		return tools.Result{}, ctx.Err()
	}
}

func (w *Worker) throughMiddleware(ctx context.Context, job *toolJob) (tools.Result, error) {
	call := job.call
	if err := job.agent.enter(&call, job.spec); err != nil {
		return tools.Result{}, err
	}
	approved, err := job.checkGuard(ctx, call)
	if err != nil {
		return tools.Result{}, err
	}
	call.Approved = approved
	attempt := func(ctx context.Context) (tools.Result, error) { return job.tool.Call(ctx, call) }
	for _, m := range slices.Backward(w.config.Middleware) {
		if next := attempt; m.Wrap != nil {
			attempt = func(ctx context.Context) (tools.Result, error) { return m.Wrap(ctx, call, next) }
		}
	}
	result, err := attempt(ctx)
	if len(result.State) == 0 {
		result.State = nil
	}
	if err != nil {
		return result, err
	}
	if err := checkResult(result); err != nil {
		return result, fmt.Errorf("the tool ran, but %w", err)
	}
	return result, nil
}

func isObject(value json.RawMessage) bool {
	return json.Valid(value) && !text.TooDeep(value) && bytes.HasPrefix(bytes.TrimSpace(value), []byte("{"))
}

func (w *Worker) rewrites() bool {
	return slices.ContainsFunc(w.config.Middleware, func(m tools.Middleware) bool { return m.Rewrite != nil })
}

// rewrite passes a call's arguments through the middleware. Its error is the
// worker's; a refusal is in what it returns.
func (w *Worker) rewrite(ctx context.Context, s *state, in input, c events.ToolCall) (*events.ToolRewritten, error) {
	call := s.toolCall(in.agent, in.past, c)
	_ = in.agent.enter(&call, events.ToolSpec{}) // Only a tool that works there needs the folder.
	arguments, err := w.rewriteAll(ctx, call)
	r := &events.ToolRewritten{CallID: c.CallID, Name: c.Name, Arguments: arguments}
	switch {
	case err != nil && ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case err != nil:
		r.Refused = cmp.Or(text.Cut(err.Error(), in.agent.MaxToolOutput), "no reason was given")
	}
	return r, nil
}

func (w *Worker) rewriteAll(ctx context.Context, call tools.Call) (arguments json.RawMessage, err error) {
	defer w.survive("middleware", &err)
	for _, m := range w.config.Middleware {
		if m.Rewrite == nil {
			continue
		}
		if call.Arguments, err = m.Rewrite(ctx, call); err != nil {
			return nil, err
		}
		if !isObject(call.Arguments) {
			return nil, errors.New("middleware made arguments that are not a JSON object")
		}
	}
	return events.NewToolCall("", "", string(call.Arguments)).Arguments, nil
}
