package mcp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
)

// goodbyeWait is how long a server has to end its session.
const goodbyeWait = time.Second

// remote carries a connection over HTTP. It is its own round tripper, since the
// SDK has no setting for headers.
type remote struct {
	settings
	sse  bool
	base *http.Transport
	lost func(error)
	// open bounds every request. The SDK detaches some from the context that it is given.
	open  context.Context
	abort context.CancelFunc
}

func (s *server) newRemote(w way, lost func(error)) *remote {
	r := &remote{settings: s.settings, sse: w.transport == viaSSE, lost: lost, base: &http.Transport{
		Proxy: http.ProxyFromEnvironment, ForceAttemptHTTP2: true, IdleConnTimeout: 30 * time.Second,
	}}
	if w.trimmed {
		trimmed := *r.url
		trimmed.Path, trimmed.RawPath = strings.TrimRight(trimmed.Path, "/"), strings.TrimRight(trimmed.RawPath, "/")
		r.url = &trimmed
	}
	r.open, r.abort = context.WithCancel(context.Background())
	return r
}

func (r *remote) transport() sdk.Transport {
	client := &http.Client{Transport: r}
	if r.sse {
		return &sdk.SSEClientTransport{Endpoint: r.url.String(), HTTPClient: client}
	}
	return &sdk.StreamableClientTransport{Endpoint: r.url.String(), HTTPClient: client}
}

// deliveredKey is the key of an *atomic.Bool in a call's context. It is set once
// the server may have acted on the call.
type deliveredKey struct{}

func (r *remote) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Scheme != r.url.Scheme || req.URL.Host != r.url.Host {
		if req.Body != nil {
			req.Body.Close()
		}
		return nil, fmt.Errorf("it points to %s://%s, and its headers are only for the address in its config", req.URL.Scheme, req.URL.Host)
	}
	ctx, cancel := context.WithCancel(req.Context())
	unhook := context.AfterFunc(r.open, cancel)
	release := func() { unhook(); cancel() }
	req = req.Clone(ctx)
	for name, value := range r.headers {
		req.Header.Set(name, value)
	}
	resp, err := r.base.RoundTrip(req)

	opErr, _ := errors.AsType[*net.OpError](err)
	unreachable := opErr != nil && opErr.Op == "dial" && ctx.Err() == nil
	turnedAway := err == nil && resp.StatusCode >= 300 && resp.StatusCode < 500
	if delivered, ok := ctx.Value(deliveredKey{}).(*atomic.Bool); ok && !unreachable && !turnedAway {
		delivered.Store(true)
	}
	if unreachable {
		r.lost(err) // The SDK takes this for a passing fault, and keeps the session.
	}
	if err != nil {
		release()
		return nil, err
	}
	resp.Body = releasingBody{resp.Body, release}
	return resp, nil
}

type releasingBody struct {
	io.ReadCloser
	release func()
}

func (b releasingBody) Close() error {
	defer b.release()
	return b.ReadCloser.Close()
}

func (r *remote) explain(err error) error { return err }

func (r *remote) close(closeSession func()) {
	defer time.AfterFunc(goodbyeWait, r.abort).Stop()
	closeSession()
	r.abort()
	r.base.CloseIdleConnections()
}
