package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
)

const (
	// maxRounds bounds the requests of a call that its server keeps answering with input_required.
	maxRounds  = 20
	roundPause = 250 * time.Millisecond
	// maxSends bounds how often one request is sent, each time on a new connection.
	maxSends = 3
)

// Call calls the tool, waiting briefly if its server is down. The error wraps [tools.ErrNotBegun] if the
// server cannot have got the call, and [tools.ErrOutcomeUnknown] if it may have and did not finish it.
//
// A server may answer that it is not done, with a state to send back. The call then goes on from that state.
// If the server also has questions for the user, the result is the next of those.
func (t *tool) Call(ctx context.Context, call tools.Call) (tools.Result, error) {
	p, err := progressOf(call)
	if err != nil {
		return tools.Result{}, err
	}
	for round := 1; len(p.Open) == 0; round++ {
		reply, err := t.send(ctx, call, p)
		switch {
		case (round > 1 || call.Resume != "") && errors.Is(err, tools.ErrNotBegun):
			return tools.Result{}, t.unfinished("could not be asked to go on (" + err.Error() + ")")
		case err != nil:
			return tools.Result{}, err
		case reply.isComplete():
			return t.origin.hideTokens(result(reply.CallToolResult))
		case reply.kind != "" && reply.kind != "input_required":
			return tools.Result{}, t.unfinished(fmt.Sprintf("answered with a result of the type %q, which Keel does not know", text.Line(reply.kind, 40)))
		case len(reply.InputRequests) > 0:
			p, err = progressAfter(reply)
			if err != nil {
				return tools.Result{}, fmt.Errorf("the MCP server %s did not finish the call: %w", t.spec.Server, err)
			}
			continue
		case reply.RequestState == "": // To ask again would be to repeat the call.
			return tools.Result{}, t.unfinished("answered input_required, with no request and no state to go on from")
		case round == maxRounds:
			return tools.Result{}, t.unfinished(fmt.Sprintf("still answered input_required after %d rounds", maxRounds))
		}
		p = progress{State: reply.RequestState}
		if err := bus.Pause(ctx, roundPause); err != nil {
			return tools.Result{}, fmt.Errorf("%w: %w", tools.ErrOutcomeUnknown, context.Cause(ctx))
		}
	}
	return p.ask()
}

func (t *tool) unfinished(why string) error {
	return fmt.Errorf("%w: the MCP server %s %s", tools.ErrOutcomeUnknown, t.spec.Server, why)
}

// callReply is a server's answer to one request of a call.
type callReply struct {
	*sdk.CallToolResult
	// kind is the resultType, which older servers leave out.
	kind string
}

func (r callReply) isComplete() bool {
	return r.kind == "complete" || r.kind == "" && r.RequestState == "" && r.InputRequests == nil
}

// send makes one request of a call. It sends it again only if the server cannot have acted on it.
func (t *tool) send(ctx context.Context, call tools.Call, p progress) (callReply, error) {
	for sends := 1; ; sends++ {
		s, conn, err := t.origin.manager.connectionTo(ctx, t.spec.Server)
		if err != nil {
			return callReply{}, fmt.Errorf("%w: %w", tools.ErrNotBegun, err)
		}
		params := &sdk.CallToolParams{Name: t.original, RequestState: p.State, InputResponses: p.responses(), Meta: metaOf(call)}
		if len(call.Arguments) > 0 {
			params.Arguments = call.Arguments
		}
		reply, delivered, err := conn.call(ctx, call, params)
		answered := rpcError(err)
		switch {
		case err == nil:
			return reply, nil
		case !delivered:
			if sends < maxSends && ctx.Err() == nil {
				if lost := conn.awaitLoss(); lost {
					continue
				}
			}
			return callReply{}, fmt.Errorf("%w: the MCP server %s: %s", tools.ErrNotBegun, s.name, s.describe(err))
		case answered != nil && !errors.Is(context.Cause(conn.ctx), errSessionLost):
			return callReply{}, errors.New(s.hideSecrets(answered.Message))
		case ctx.Err() != nil:
			return callReply{}, fmt.Errorf("%w: %w", tools.ErrOutcomeUnknown, context.Cause(ctx))
		default:
			if lost := conn.awaitLoss(); lost {
				err = conn.reason()
			}
			return callReply{}, fmt.Errorf("%w: the MCP server %s: %s", tools.ErrOutcomeUnknown, s.name, s.describe(err))
		}
	}
}

// metaOf returns a call's _meta, or nil. It names the caller too, since stdio has no headers.
func metaOf(call tools.Call) sdk.Meta {
	meta := sdk.Meta{"traceparent": call.TraceParent, "keel/tenant": call.Tenant, "keel/user": call.User}
	maps.DeleteFunc(meta, func(_ string, value any) bool { return value == "" })
	if len(meta) == 0 {
		return nil
	}
	return meta
}

// connectionTo waits briefly for a server to be up. One that is down is tried at once, whatever its backoff.
func (m *Manager) connectionTo(ctx context.Context, name string) (s *server, conn *connection, err error) {
	ctx, cancel := context.WithTimeout(ctx, m.timeouts.reconnect)
	defer cancel()
	var wake sync.Once
	m.await(ctx, func() bool {
		s = m.servers[name]
		switch {
		case s == nil:
			err = fmt.Errorf("the MCP server %s is down: it has been removed", name)
		case s.disabled:
			err = fmt.Errorf("the MCP server %s is down: it is disabled", name)
		case s.connection != nil && s.connection.ctx.Err() == nil:
			conn, err = s.connection, nil
		default:
			err = fmt.Errorf("the MCP server %s is down: %s", name, cmp.Or(s.status.Error, "it is starting"))
			wake.Do(s.retryNow)
			return false
		}
		return true
	})
	return s, conn, err
}

// call also reports whether the server may have acted on a request that failed.
func (conn *connection) call(ctx context.Context, call tools.Call, params *sdk.CallToolParams) (reply callReply, delivered bool, err error) {
	if err := ctx.Err(); err != nil {
		return reply, false, err
	}
	open := conn.inUse.TryRLock()
	if !open {
		return reply, false, errDisconnected
	}
	release := sync.OnceFunc(conn.inUse.RUnlock)
	defer release()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(conn.calls, cancel)()

	watched, ex := withExchange(ctx)
	announce, remove := conn.openCalls.add(ctx, call)
	defer remove()
	ex.owner, ex.onQuestion = call.Owner, announce
	if call.Ask == nil && conn.session.InitializeResult().ProtocolVersion > legacyVersion {
		// A newer server is told with each call what it may ask for, and may have a way to do without.
		params.Meta = maps.Collect(maps.All(params.Meta))
		params.Meta[sdk.MetaKeyClientCapabilities] = struct{}{}
	}
	reply.CallToolResult, err = conn.session.CallTool(watched, params)
	conn.failing.Store(err != nil)
	if err == nil {
		conn.worked.Store(true)
		var exact struct {
			ResultType        string `json:"resultType"`
			StructuredContent any    `json:"structuredContent"`
		}
		err = ex.decodeResult(&exact)
		reply.kind, reply.StructuredContent = exact.ResultType, exact.StructuredContent
		return reply, true, err
	}
	conn.relist() // The tool may have changed, or the server may be failing.
	if conn.transport != transportStdio {
		if isRefusal(ex, err) {
			conn.checkSession(ctx, conn.fail)
		}
		return reply, ex.delivered.Load(), err
	}
	if errors.Is(err, sdk.ErrConnectionClosed) {
		// A server's own error can look like this one, but leaves the connection up.
		lost := conn.awaitLoss()
		return reply, !lost, err
	}
	if isRefusal(ex, err) {
		release()
		conn.checkSession(ctx, conn.failIfIdle) // A new session is a new process, which would cut other calls short.
	}
	return reply, true, err
}

// checkSession calls end if the server also refuses a harmless request. That finds a forgotten
// session whatever words and status the server has for it.
func (conn *connection) checkSession(ctx context.Context, end func(cause error)) {
	const probeWait = 5 * time.Second
	if conn.ctx.Err() != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, probeWait)
	defer cancel()
	ctx, ex := withExchange(ctx)
	_, err := conn.session.ListTools(ctx, uncached(""))
	if isRefusal(ex, err) {
		end(fmt.Errorf("%w: %w", errSessionLost, err))
	}
}

// isRefusal reports whether a server answered a request with an error, other than one that says to come back
// later.
func isRefusal(ex *exchange, err error) bool {
	switch status := int(ex.status.Load()); status {
	case http.StatusRequestTimeout, http.StatusTooManyRequests, http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return false
	default:
		return status >= http.StatusBadRequest || rpcError(err) != nil
	}
}

// awaitLoss waits briefly, and reports whether the connection has ended. A failed call can return just before
// it does.
func (conn *connection) awaitLoss() bool { return bus.Pause(conn.ctx, 100*time.Millisecond) != nil }

// rpcError returns the JSON-RPC error that the server answered with, or nil if err is of another kind.
func rpcError(err error) *jsonrpc.Error {
	const rejectedByTransport = -32005 // The SDK's own, for a request that got no answer.
	if answer, ok := errors.AsType[*jsonrpc.Error](err); ok && answer.Code != rejectedByTransport {
		return answer
	}
	return nil
}
