package mcp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
)

const (
	// legacyVersion is the last that begins with initialize, and not server/discover.
	legacyVersion = "2025-11-25"
	maxPages      = 100
)

var errDisconnected = errors.New("it closed the connection")

// patience is how long a server gets for each thing.
type patience struct {
	// discover is the wait for an answer to server/discover, which some servers ignore.
	discover time.Duration
	// probe is the wait for a whole handshake that begins with it, since others hang on it.
	probe time.Duration
	// start is the wait for any other handshake, or for a list of tools.
	start time.Duration
	// comeback is how long a call waits for a server that is down.
	comeback time.Duration
}

func usualPatience() patience {
	return patience{discover: 3 * time.Second, probe: 15 * time.Second, start: time.Minute, comeback: 5 * time.Second}
}

// way is one manner of connecting.
type way struct {
	transport string
	// version is empty for the newest, which begins with discovery.
	version string
	// patient waits for discovery, for a slow server that refuses the older handshake.
	patient bool
	// trimmed drops a slash from the end of the URL. Some servers need one, and others refuse it.
	trimmed bool
}

func (s *server) ways() []way {
	var ways []way
	for _, transport := range s.transports {
		if legacy := (way{transport: transport, version: legacyVersion}); transport == viaSSE {
			ways = append(ways, legacy)
		} else {
			ways = append(ways, way{transport: transport}, legacy, way{transport: transport, patient: true})
		}
	}
	if s.url != nil && s.url.Path != "/" && strings.HasSuffix(s.url.Path, "/") {
		for _, w := range ways {
			w.trimmed = true
			ways = append(ways, w)
		}
	}
	return ways
}

// link is one connection to a server.
type link struct {
	transport    string
	session      *sdk.ClientSession
	carrier      carrier
	toolsChanged chan struct{}
	// life ends, with the cause, when the connection is lost or no longer wanted.
	life context.Context
	fail context.CancelCauseFunc
}

// carrier is the process or the HTTP client under a connection.
type carrier interface {
	transport() sdk.Transport
	// explain returns what it knows of why a connection failed, or else err.
	explain(err error) error
	// close frees all that it holds, even if the server does not cooperate. It calls
	// closeSession at the moment that suits it.
	close(closeSession func())
}

// connect tries each way in turn, and moves the one that works to the front.
func (s *server) connect(ways []way) (*link, error) {
	var failure error
	for i, w := range ways {
		if w.patient && i > 0 && refusal(failure) == nil {
			continue
		}
		l, err := s.dial(w)
		if err == nil {
			copy(ways[1:], ways[:i])
			ways[0] = w
			return l, nil
		}
		// A guess at another transport or URL explains nothing by failing.
		if w.transport == s.transports[0] && !w.trimmed {
			failure = err
		}
	}
	return nil, failure
}

func (s *server) dial(w way) (*link, error) {
	if err := s.life.Err(); err != nil {
		return nil, err
	}
	l := &link{transport: w.transport, toolsChanged: make(chan struct{}, 1)}
	l.life, l.fail = context.WithCancelCause(s.life)
	var err error
	if w.transport != viaStdio {
		l.carrier = s.newRemote(w, l.fail)
	} else if l.carrier, err = s.startProcess(); err != nil {
		l.fail(err)
		return nil, err
	}

	wait, discoverWait := s.manager.patience.start, s.manager.patience.start
	if w.version == "" && !w.patient {
		wait, discoverWait = s.manager.patience.probe, s.manager.patience.discover
	}
	// A deadline on the context would also end the stream of an SSE server.
	deadline := time.AfterFunc(wait, func() { l.fail(fmt.Errorf("it did not answer within %s", wait)) })
	defer deadline.Stop()

	// Parts of Connect heed no context, and return only once the carrier is closed.
	client := l.newClient(discoverWait)
	connected := make(chan *sdk.ClientSession)
	go func() {
		session, err := client.Connect(l.life, l.carrier.transport(), &sdk.ClientSessionOptions{ProtocolVersion: w.version})
		if err == nil {
			select {
			case connected <- session:
				err = session.Wait()
			case <-l.life.Done():
				session.Close()
			}
		}
		if err == nil {
			err = errDisconnected
		}
		l.fail(err)
	}()
	select {
	case l.session = <-connected:
		return l, nil
	case <-l.life.Done():
		defer l.carrier.close(func() {})
		return nil, l.reason()
	}
}

func (l *link) newClient(discoverWait time.Duration) *sdk.Client {
	client := sdk.NewClient(&sdk.Implementation{Name: "keel", Version: "1"}, &sdk.ClientOptions{
		// By default it offers roots, which some servers take in place of their arguments.
		Capabilities: &sdk.ClientCapabilities{},
		// Listing from here would hold up the server's other notifications.
		ToolListChangedHandler: func(context.Context, *sdk.ToolListChangedRequest) {
			select {
			case l.toolsChanged <- struct{}{}:
			default:
			}
		},
	})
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

// listTools stops at a cursor that repeats, which the SDK's iterator follows for ever.
func (l *link) listTools(wait time.Duration) ([]*sdk.Tool, error) {
	ctx, cancel := context.WithTimeout(l.life, wait)
	defer cancel()
	var all []*sdk.Tool
	for cursors := []string{""}; len(cursors) <= maxPages; {
		page, err := l.session.ListTools(ctx, &sdk.ListToolsParams{Cursor: cursors[len(cursors)-1]})
		if offers := l.session.InitializeResult().Capabilities; refusal(err) != nil && (offers == nil || offers.Tools == nil) {
			return nil, nil // It has only prompts or resources.
		}
		if err != nil {
			return nil, err
		}
		if all = append(all, page.Tools...); slices.Contains(cursors, page.NextCursor) {
			return all, nil
		}
		cursors = append(cursors, page.NextCursor)
	}
	return nil, fmt.Errorf("the list has over %d pages", maxPages)
}

// reason says why the link's life ended.
func (l *link) reason() error { return l.carrier.explain(context.Cause(l.life)) }

// close follows the end of the link's life, which has cancelled the calls that
// the session would wait for.
func (l *link) close() { l.carrier.close(func() { l.session.Close() }) }
