package mcp

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
)

// legacyVersion is the last that begins with initialize, and not server/discover.
const legacyVersion = "2025-11-25"

var (
	errDisconnected = errors.New("it closed the connection")
	errSessionLost  = errors.New("it no longer accepts its session")
	errLoginChanged = errors.New("its login has changed")
)

// timeouts is how long a server gets for each stage.
type timeouts struct {
	// discover is the wait for an answer to server/discover, which some servers ignore.
	discover time.Duration
	// probe is the wait for a whole handshake that begins with server/discover, on which some servers hang.
	probe time.Duration
	// start is the wait for any other handshake, or for a list of tools.
	start time.Duration
	// reconnect is how long a call waits for a server that is down.
	reconnect time.Duration
}

func defaultTimeouts() timeouts {
	return timeouts{discover: 3 * time.Second, probe: 15 * time.Second, start: time.Minute, reconnect: 5 * time.Second}
}

// strategy is one way to connect. Servers differ in what they accept, so several are tried in turn.
type strategy struct {
	transport string
	// version is empty for the newest, which begins with discovery.
	version string
	// slowDiscovery gives discovery the long timeout, for a slow server that refuses the older handshake.
	slowDiscovery bool
	// trimSlash drops a slash from the end of the URL. Some servers need one, and others refuse it.
	trimSlash bool
}

func (s *server) strategies() []strategy {
	var strategies []strategy
	for _, transport := range s.transports {
		legacy := (strategy{transport: transport, version: legacyVersion})
		if transport == transportSSE {
			strategies = append(strategies, legacy)
		} else {
			strategies = append(strategies, strategy{transport: transport}, legacy, strategy{transport: transport, slowDiscovery: true})
		}
	}
	if s.url != nil && s.url.Path != "/" && strings.HasSuffix(s.url.Path, "/") {
		for _, how := range strategies {
			how.trimSlash = true
			strategies = append(strategies, how)
		}
	}
	return strategies
}

// connection is one session with a server, from its handshake until it is lost.
type connection struct {
	transport    string
	session      *sdk.ClientSession
	backend      backend
	toolsChanged chan struct{}
	// ctx ends, with the cause, when the connection is lost or no longer wanted.
	ctx  context.Context
	fail context.CancelCauseFunc
	// calls ends the calls that are under way. Over HTTP it outlasts ctx: each call has its own response,
	// which tells whether it ran, and cutting it off would make that unknown.
	calls context.Context
	// inUse is read-locked by each call, and locked for good when the connection closes.
	inUse sync.RWMutex
	// worked says that some call got a result, and failing that the latest did not.
	worked, failing atomic.Bool
	openCalls       openCalls
}

// backend is the process or the HTTP client under a connection.
type backend interface {
	transport() sdk.Transport
	// explain returns what it knows of why a connection failed, or else err.
	explain(err error) error
	// close frees all that it holds, even if the server does not cooperate. It calls
	// closeSession at the moment that suits it.
	close(closeSession func())
}

// connect tries each strategy in turn, and moves the one that works to the front for the next time.
func (s *server) connect(strategies []strategy) (*connection, error) {
	var failure error
	for i, how := range strategies {
		if how.slowDiscovery && i > 0 && rpcError(failure) == nil {
			continue
		}
		conn, err := s.dial(how)
		if err == nil {
			copy(strategies[1:], strategies[:i])
			strategies[0] = how
			return conn, nil
		}
		if isAuthError(err) { // No other strategy would get a token.
			return nil, err
		}
		// Report the failure of what was configured, and not that of a fallback transport or URL.
		if how.transport == s.transports[0] && !how.trimSlash {
			failure = err
		}
	}
	return nil, failure
}

func (s *server) dial(how strategy) (*connection, error) {
	if err := s.ctx.Err(); err != nil {
		return nil, err
	}
	conn := &connection{transport: how.transport, toolsChanged: make(chan struct{}, 1)}
	conn.ctx, conn.fail = context.WithCancelCause(s.ctx)
	if how.transport == transportStdio {
		stdio, err := s.startProcess(conn)
		if err != nil {
			conn.fail(err)
			return nil, err
		}
		conn.backend, conn.calls = stdio, conn.ctx
	} else {
		conn.backend, conn.calls = s.newHTTPBackend(how, conn), s.ctx
	}

	wait, discoverWait := s.manager.timeouts.start, s.manager.timeouts.start
	if how.version == "" && !how.slowDiscovery {
		wait, discoverWait = s.manager.timeouts.probe, s.manager.timeouts.discover
	}
	// A deadline on the context would also end the stream of an SSE server.
	deadline := time.AfterFunc(wait, func() { conn.fail(fmt.Errorf("it did not answer within %s", wait)) })
	defer deadline.Stop()

	// Parts of Connect ignore the context, and return only once the backend is closed.
	client := conn.newClient(discoverWait)
	connected := make(chan *sdk.ClientSession)
	go func() {
		session, err := client.Connect(conn.ctx, conn.backend.transport(), &sdk.ClientSessionOptions{ProtocolVersion: how.version})
		if err == nil {
			select {
			case connected <- session:
				err = session.Wait()
			case <-conn.ctx.Done():
				session.Close()
			}
		}
		if err == nil {
			err = errDisconnected
		} else if errors.Is(err, sdk.ErrSessionMissing) { // The stream of notifications found it out.
			err = errSessionLost
		}
		conn.fail(err)
	}()
	select {
	case conn.session = <-connected:
		return conn, nil
	case <-conn.ctx.Done():
		defer conn.backend.close(func() {})
		return nil, conn.reason()
	}
}

func (conn *connection) newClient(discoverWait time.Duration) *sdk.Client {
	client := sdk.NewClient(&sdk.Implementation{Name: "keel", Version: "1"}, &sdk.ClientOptions{
		// By default it offers roots, which some servers take in place of their arguments.
		Capabilities:       &sdk.ClientCapabilities{},
		ElicitationHandler: conn.openCalls.elicit,
		// Listing from here would hold up the server's other notifications.
		ToolListChangedHandler: func(context.Context, *sdk.ToolListChangedRequest) { conn.relist() },
		// Its own rounds take input_required with only a state for a finished call.
		MultiRoundTrip: &sdk.MultiRoundTripOptions{Disabled: true},
	})
	client.AddSendingMiddleware(conn.keepListFresh)
	// When discovery fails, the SDK goes on to initialize on the same connection.
	client.AddSendingMiddleware(func(next sdk.MethodHandler) sdk.MethodHandler {
		return func(ctx context.Context, method string, req sdk.Request) (sdk.Result, error) {
			if method == "server/discover" {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, discoverWait)
				defer cancel()
			}
			return next(ctx, method, req)
		}
	})
	return client
}

// reason returns why the connection ended.
func (conn *connection) reason() error { return conn.backend.explain(context.Cause(conn.ctx)) }

// failIfIdle ends the connection unless a call is under way, which may be why the server answers nothing else.
func (conn *connection) failIfIdle(cause error) {
	idle := conn.inUse.TryLock()
	if idle {
		conn.fail(cause)
		conn.inUse.Unlock()
	}
}

// close releases a connection whose context has ended. It first waits for the calls to a remote server. Those
// to a process may be stuck on its input, and end as that closes.
func (conn *connection) close() {
	if conn.transport != transportStdio {
		conn.inUse.Lock()
	}
	conn.backend.close(func() { conn.session.Close() })
}
