package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/tools"
)

// tool finds its server by name at each call, so that it outlives a restart, and
// the server's replacement.
type tool struct {
	origin *server
	// original is the server's own name for it.
	original string
	spec     events.ToolSpec
}

// adopt makes tools of those that a server offers.
func (s *server) adopt(offered []*sdk.Tool) []*tool {
	byName := map[string]*sdk.Tool{}
	for _, t := range offered {
		if t != nil && t.Name != "" && s.takes(t.Name) {
			byName[t.Name] = t
		}
	}
	originals := slices.Sorted(maps.Keys(byName))
	names := toolNames(s.prefix, originals)
	var adopted []*tool
	for _, original := range originals {
		t := byName[original]
		hints := cmp.Or(t.Annotations, &sdk.ToolAnnotations{})
		adopted = append(adopted, &tool{origin: s, original: original, spec: events.ToolSpec{
			Name: names[original], Description: cmp.Or(t.Description, t.Title), Parameters: parameters(t.InputSchema),
			Server: s.name, Timeout: s.timeout, OnHost: s.url == nil,
			Sensitive: !hints.ReadOnlyHint, Idempotent: hints.ReadOnlyHint || hints.IdempotentHint,
		}})
	}
	return adopted
}

func (t *tool) Spec() events.ToolSpec { return t.spec }

func (t *tool) Call(ctx context.Context, call tools.Call) (tools.Result, error) {
	m := t.origin.manager
	waiting, cancel := context.WithTimeout(ctx, m.patience.comeback)
	defer cancel()
	for {
		s, l, err := m.linkTo(waiting, t.spec.Server)
		if err != nil {
			return tools.Result{}, fmt.Errorf("%w: %w", tools.ErrNotBegun, err)
		}
		reply, delivered, err := l.call(ctx, t.original, call)
		switch refused := refusal(err); {
		case err == nil:
			return result(reply)
		case !delivered && waiting.Err() == nil && l.isLost():
			// It is safe to try again on the next connection.
		case !delivered:
			return tools.Result{}, fmt.Errorf("%w: the MCP server %s: %s", tools.ErrNotBegun, s.name, s.describe(err))
		case refused != nil:
			return tools.Result{}, errors.New(s.redactor.Replace(refused.Message))
		case ctx.Err() != nil:
			return tools.Result{}, fmt.Errorf("%w: %w", tools.ErrOutcomeUnknown, context.Cause(ctx))
		default:
			if l.isLost() {
				err = l.reason()
			}
			return tools.Result{}, fmt.Errorf("%w: the MCP server %s: %s", tools.ErrOutcomeUnknown, s.name, s.describe(err))
		}
	}
}

// linkTo waits until a server is up, or ctx ends.
func (m *Manager) linkTo(ctx context.Context, name string) (s *server, l *link, err error) {
	m.await(ctx, func() bool {
		switch s = m.servers[name]; {
		case s == nil:
			err = fmt.Errorf("the MCP server %s is down: it has been removed", name)
		case s.disabled:
			err = fmt.Errorf("the MCP server %s is down: it is disabled", name)
		case s.link != nil && s.link.life.Err() == nil:
			l, err = s.link, nil
		default:
			err = fmt.Errorf("the MCP server %s is down: %s", name, cmp.Or(s.status.Error, "it is starting"))
			return false
		}
		return true
	})
	return s, l, err
}

// call also reports whether the server may have acted on a call that failed.
func (l *link) call(ctx context.Context, name string, call tools.Call) (reply *sdk.CallToolResult, delivered bool, err error) {
	if err := ctx.Err(); err != nil {
		return nil, false, err
	}
	var overHTTP atomic.Bool
	ctx, cancel := context.WithCancel(context.WithValue(ctx, deliveredKey{}, &overHTTP))
	defer cancel()
	defer context.AfterFunc(l.life, cancel)()

	params := &sdk.CallToolParams{Name: name}
	if len(call.Arguments) > 0 {
		params.Arguments = call.Arguments
	}
	if call.TraceParent != "" {
		params.Meta = sdk.Meta{"traceparent": call.TraceParent}
	}
	reply, err = l.session.CallTool(ctx, params)
	if l.transport == viaStdio {
		// A server's own error can look like ErrConnectionClosed, but leaves the link up.
		return reply, !errors.Is(err, sdk.ErrConnectionClosed) || !l.isLost(), err
	}
	return reply, overHTTP.Load(), err
}

// isLost is for after a failed call, which can return just before the link ends.
func (l *link) isLost() bool { return bus.Pause(l.life, 100*time.Millisecond) != nil }

// refusal returns the error that a server answered with, if err is one.
func refusal(err error) *jsonrpc.Error {
	const rejectedByTransport = -32005 // The SDK's own, for a request that got no answer.
	if answer, ok := errors.AsType[*jsonrpc.Error](err); ok && answer.Code != rejectedByTransport {
		return answer
	}
	return nil
}
