package mcp

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"mime"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel/bus"
)

const (
	// closeWait is how long a server has to end its session.
	closeWait = time.Second
	// maxHTTPMessage holds a result with all the attachments that an event may have, in base64.
	maxHTTPMessage = 64 << 20
	// maxRefusal is how much of a message is read to see whether it says that the session is lost.
	maxRefusal = 4 << 10
)

// httpBackend carries a connection over HTTP. It is its own round tripper, since the SDK has no setting for
// headers.
type httpBackend struct {
	settings
	sse  bool
	base *http.Transport
	auth *authorizer
	conn *connection
	// listened is set once the stream of notifications has been open.
	listened atomic.Bool
	// open bounds every request. The SDK detaches some from the context that it is given.
	open  context.Context
	abort context.CancelFunc
}

func (s *server) newHTTPBackend(how strategy, conn *connection) *httpBackend {
	r := &httpBackend{settings: s.settings, sse: how.transport == transportSSE, auth: s.auth, conn: conn, base: &http.Transport{
		Proxy: http.ProxyFromEnvironment, ForceAttemptHTTP2: true, IdleConnTimeout: 30 * time.Second,
	}}
	if how.trimSlash {
		trimmed := *r.url
		trimmed.Path, trimmed.RawPath = strings.TrimRight(trimmed.Path, "/"), strings.TrimRight(trimmed.RawPath, "/")
		r.url = &trimmed
	}
	r.open, r.abort = context.WithCancel(context.Background())
	return r
}

func (r *httpBackend) transport() sdk.Transport {
	client := &http.Client{Transport: r}
	if r.sse {
		return watchedTransport{&sdk.SSEClientTransport{Endpoint: r.url.String(), HTTPClient: client}}
	}
	return &sdk.StreamableClientTransport{Endpoint: r.url.String(), HTTPClient: client}
}

// RoundTrip sends a request, and records in its exchange what became of it. It ends the connection if the
// server is unreachable or has forgotten the session, both of which the SDK takes for one failed request.
func (r *httpBackend) RoundTrip(req *http.Request) (*http.Response, error) {
	ex := exchangeIn(req.Context())
	if err := r.checkRequest(req, ex); err != nil {
		if req.Body != nil {
			req.Body.Close()
		}
		return nil, err
	}
	resp, err := r.send(req)
	opErr, _ := errors.AsType[*net.OpError](err)
	unreachable := opErr != nil && opErr.Op == "dial" && req.Context().Err() == nil
	// Without a token there is no handshake. A call without one fails by itself, as others may need none.
	unauthorized := isAuthError(err)
	if unreachable || unauthorized && ex == nil && (r.sse || req.Method == http.MethodPost) {
		r.conn.fail(err)
	}
	if ex == nil {
		if err == nil && req.Method == http.MethodGet && resp.StatusCode == http.StatusOK {
			if reopened := r.listened.Swap(true); reopened {
				r.conn.relist() // A change may have been announced in the gap.
			}
		}
		return resp, err
	}

	rejected := unauthorized || err == nil && resp.StatusCode >= 300 && resp.StatusCode < 500
	if !unreachable && !rejected {
		ex.delivered.Store(true)
	}
	if err != nil {
		ex.end()
		return nil, err
	}
	ex.status.Store(int32(resp.StatusCode))
	inSession := r.sse || req.Header.Get("Mcp-Session-Id") != ""
	if inSession && resp.StatusCode >= http.StatusBadRequest {
		if err := refusalIn(resp); err != nil {
			if errors.Is(err, errSessionLost) {
				r.conn.fail(err)
			}
			resp.Body.Close()
			return nil, err
		}
	}
	if !r.sse && resp.StatusCode/100 != 3 {
		mediaType, _, _ := mime.ParseMediaType(resp.Header.Get("Content-Type"))
		resp.Body = &watchedBody{ReadCloser: resp.Body, isStream: mediaType == "text/event-stream", ex: ex, onResponse: func(response *jsonrpc.Response) error {
			return r.answer(ex, response, inSession)
		}}
	}
	return resp, nil
}

// checkRequest refuses any other origin, so that a redirect cannot send the headers elsewhere.
func (r *httpBackend) checkRequest(req *http.Request, ex *exchange) error {
	switch {
	case req.URL.Scheme != r.url.Scheme || req.URL.Host != r.url.Host:
		return fmt.Errorf("it points to %s://%s, and its headers are only for the address in its config", req.URL.Scheme, req.URL.Host)
	case ex != nil && ex.abandoned.Load():
		return context.Canceled
	}
	return nil
}

// send adds the configured headers, the caller's and the access token, and ends the request when the backend closes.
func (r *httpBackend) send(req *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancel(req.Context())
	unhook := context.AfterFunc(r.open, cancel)
	release := func() { unhook(); cancel() }
	req = req.Clone(ctx)
	for name, value := range r.headers {
		req.Header.Set(name, value)
	}
	if ex := exchangeIn(ctx); ex != nil {
		bus.SetOwnerHeaders(req.Header, ex.owner)
	}
	resp, err := r.auth.roundTrip(r.base, req)
	if err != nil {
		release()
		return nil, err
	}
	resp.Body = releasingBody{resp.Body, release}
	return resp, nil
}

var (
	mentionsSession = regexp.MustCompile(`(?i)session|not initiali[sz]ed`)
	// forgottenSession is narrower, for the answer to a call: a tool may have sessions of its own to report on.
	forgottenSession = regexp.MustCompile(`(?i)(^|: )((mcp )?session (id )?(not found|expired|terminated)|(no valid|invalid|unknown) (mcp.)?session|server not initiali[sz]ed)`)
	// sessionCodes are the JSON-RPC errors that servers' SDKs use for a session.
	sessionCodes = []int64{jsonrpc.CodeInvalidRequest, -32000, -32001}
)

// refusalIn returns the error in a response with a failed status, or nil if it is a JSON-RPC answer for the SDK
// to read. The error wraps errSessionLost if the server plainly says so: the protocol has 404 for that, and
// many servers send 400 or another status with words of their own. Other cases are left to
// [connection.checkSession].
func refusalIn(resp *http.Response) error {
	body := bufio.NewReaderSize(resp.Body, maxRefusal)
	head, _ := body.Peek(maxRefusal) // The SDK meets any error again.
	resp.Body = struct {
		io.Reader
		io.Closer
	}{body, resp.Body}

	response := responseIn(head)
	answersRequest := response != nil && hasOurID(response)
	gone := resp.StatusCode == http.StatusNotFound || resp.StatusCode == http.StatusGone
	overQuota := resp.StatusCode == http.StatusTooManyRequests // Its words may be about the session's quota.
	err := errors.New(strings.TrimSpace(resp.Status + " " + strings.ToValidUTF8(string(head), "?")))
	switch {
	case answersRequest && !isAboutSession(response):
		return nil
	case gone, !overQuota && mentionsSession.Match(head):
		return fmt.Errorf("%w: %w", errSessionLost, err)
	}
	return err
}

// hasOurID tells an answer from an error about the transport, whose id is null or a word such as "server-error".
func hasOurID(response *jsonrpc.Response) bool {
	_, numbered := response.ID.Raw().(int64)
	return numbered
}

func isAboutSession(response *jsonrpc.Response) bool {
	answer := rpcError(response.Error)
	return answer != nil && slices.Contains(sessionCodes, answer.Code) && forgottenSession.MatchString(answer.Message)
}

// answer takes the JSON-RPC response in the body of a request.
func (r *httpBackend) answer(ex *exchange, response *jsonrpc.Response, inSession bool) error {
	misaddressed := response.Error != nil && !hasOurID(response) && ex.status.Load() == http.StatusOK
	if misaddressed || inSession && isAboutSession(response) {
		r.conn.fail(fmt.Errorf("%w: %w", errSessionLost, response.Error))
	}
	if misaddressed {
		return response.Error // The SDK would drop it, and wait for an answer until the timeout.
	}
	ex.answer(response)
	return nil
}

// watchedBody finds the JSON-RPC response in a body, or in its server-sent events, as the SDK reads it.
type watchedBody struct {
	io.ReadCloser
	isStream   bool
	ex         *exchange
	onResponse func(*jsonrpc.Response) error
	// line is the part of a stream's line that has come, and message the body or the event's data so far.
	line, message []byte
}

func (b *watchedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if failure := b.scan(p[:n], errors.Is(err, io.EOF)); failure != nil {
		return 0, failure
	}
	return n, err
}

func (b *watchedBody) scan(data []byte, last bool) error {
	if len(b.line)+len(b.message) > maxHTTPMessage {
		return fmt.Errorf("it sent a message of over %d MiB", maxHTTPMessage>>20)
	}
	if b.isStream {
		for piece := range bytes.Lines(data) {
			b.line = append(b.line, piece...)
			if !bytes.HasSuffix(piece, []byte("\n")) {
				break
			}
			if err := b.endLine(); err != nil {
				return err
			}
		}
	} else {
		b.message = append(b.message, data...)
	}
	if !last {
		return nil
	}
	return errors.Join(b.endLine(), b.endMessage())
}

func (b *watchedBody) endLine() error {
	line := bytes.TrimRight(b.line, "\r\n")
	b.line = b.line[:0]
	if len(line) == 0 {
		return b.endMessage()
	}
	if data, ok := bytes.CutPrefix(line, []byte("data:")); ok {
		b.message = append(append(b.message, data...), '\n')
	}
	return nil
}

func (b *watchedBody) endMessage() error {
	response := responseIn(b.message) // The SDK reports one that is malformed.
	if response == nil && b.ex.onQuestion != nil {
		if question, ok := elicitationIn(b.message); ok {
			b.ex.onQuestion(question)
		}
	}
	b.message = nil
	if response == nil {
		return nil
	}
	return b.onResponse(response)
}

func (b *watchedBody) Close() error {
	b.ex.end()
	return b.ReadCloser.Close()
}

type releasingBody struct {
	io.ReadCloser
	release func()
}

func (b releasingBody) Close() error {
	defer b.release()
	return b.ReadCloser.Close()
}

func (r *httpBackend) explain(err error) error { return err }

func (r *httpBackend) close(closeSession func()) {
	defer time.AfterFunc(closeWait, r.abort).Stop()
	closeSession()
	r.abort()
	r.base.CloseIdleConnections()
}
