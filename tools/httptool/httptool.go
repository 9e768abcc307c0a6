// Package httptool makes a tool of an HTTP endpoint. Begin with [New].
//
// endpoint.go builds a request from the templates of a [Config], and httptool.go sends it and keeps the
// config's secrets out of its errors.
package httptool

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
)

const (
	defaultTimeout   = 30 * time.Second
	defaultMaxOutput = 16000
	noParameters     = `{"type":"object","properties":{}}`
	maxRedirects     = 10
	// An idempotent tool sends a call at most maxTries times, with pauses that double from firstBackoff.
	maxTries, firstBackoff = 5, 200 * time.Millisecond
	cutMarker              = "\n[cut: the answer is longer]"
	// secretRoom is read past the limit, so that a secret which straddles it is still seen whole.
	secretRoom = 4 << 10
)

// Config describes an endpoint. The tags are its keys under http in keel.yaml.
//
// URL, the values of Headers, and Body are templates over args, state, session and
// run. Each {{ … }} is escaped for where it lands.
type Config struct {
	// Method is GET by default.
	Method string `yaml:"method"`
	// URL may have {{ … }} only after its host.
	URL     string            `yaml:"url"`
	Headers map[string]string `yaml:"headers"`
	// Body is JSON unless Headers has another Content-Type. Without one, POST, PUT
	// and PATCH send the arguments.
	Body string `yaml:"body"`
}

// New returns a tool that calls an endpoint, and takes the body of a 2xx response as its result. Any other
// status is an error. By default the tool has no parameters, and a timeout of 30 s, or of a day if it is async.
//
// A call retries while the server is unreachable, and at its timeout fails with [tools.ErrNotBegun]. If the
// connection breaks later, it fails with [tools.ErrOutcomeUnknown]. An idempotent tool retries that too,
// and a transient status such as 429 or 503: up to five tries, as Retry-After and its timeout allow. Redirects
// are followed only within the origin.
//
// New fails if the method, the URL, a header or a template is invalid.
func New(spec events.ToolSpec, config Config) (tools.Tool, error) {
	endpoint, err := newEndpoint(config)
	if err != nil {
		return nil, fmt.Errorf("the tool %s: %w", spec.Name, err)
	}
	if spec.Parameters == nil {
		spec.Parameters = json.RawMessage(noParameters)
	}
	if !spec.Async {
		spec.Timeout = cmp.Or(spec.Timeout, defaultTimeout)
	}
	return &tool{spec: spec, endpoint: endpoint, client: newClient(spec.Idempotent)}, nil
}

func newClient(idempotent bool) *http.Client {
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, IdleConnTimeout: time.Minute}
	if !idempotent {
		// net/http sends a GET, or any request with an Idempotency-Key, again if a
		// reused connection breaks, and any request again after some HTTP/2 resets.
		// On a fresh HTTP/1 connection it never does.
		transport.DisableKeepAlives = true
		transport.Protocols = new(http.Protocols)
		transport.Protocols.SetHTTP1(true)
	}
	return &http.Client{Transport: transport, CheckRedirect: checkRedirect}
}

// checkRedirect keeps the secrets with the host that they are for. It also refuses
// to turn a write into a GET, which would seem to succeed, unless a 303 asks for it.
func checkRedirect(next *http.Request, via []*http.Request) error {
	last := via[len(via)-1]
	sameOrigin := next.URL.Scheme == last.URL.Scheme && strings.EqualFold(next.URL.Host, last.URL.Host)
	sameAction := next.Method == last.Method || next.Response.StatusCode == http.StatusSeeOther
	if !sameOrigin || !sameAction || len(via) > maxRedirects {
		return http.ErrUseLastResponse
	}
	return nil
}

type tool struct {
	spec     events.ToolSpec
	endpoint *endpoint
	client   *http.Client
}

// CloseIdleConnections lets a host that is closing leave nothing behind.
func (t *tool) CloseIdleConnections() { t.client.CloseIdleConnections() }

func (t *tool) Spec() events.ToolSpec { return t.spec }

func (t *tool) Call(ctx context.Context, call tools.Call) (tools.Result, error) {
	if t.spec.Async && call.ResultURL == "" {
		return tools.Result{}, fmt.Errorf("%w: its job would have no URL to post to; start the runtime with --public-url", tools.ErrNotBegun)
	}
	var answer reply
	for try := 1; ; try++ {
		previous := answer
		answer = t.send(ctx, call)
		if try > 1 && errors.Is(answer.err, tools.ErrNotBegun) {
			return tools.Result{}, previous.err // The call did begin, and the server's last answer says more.
		}
		if !t.spec.Idempotent || !answer.transient || try == maxTries {
			return answer.result, answer.err
		}
		pause := max(answer.retryAfter, backoff(try))
		if deadline, set := ctx.Deadline(); set && time.Until(deadline) <= pause {
			return tools.Result{}, answer.err
		}
		if err := bus.Pause(ctx, pause); err != nil {
			return tools.Result{}, answer.err
		}
	}
}

// reply is the outcome of one request.
type reply struct {
	result tools.Result
	err    error
	// transient means that the same request may succeed later.
	transient  bool
	retryAfter time.Duration
}

// send makes one request. It waits for a server that is unreachable, which cannot have got it.
func (t *tool) send(ctx context.Context, call tools.Call) reply {
	var connected atomic.Bool
	traced := httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GotConn: func(httptrace.GotConnInfo) { connected.Store(true) },
	})
	for pause := 25 * time.Millisecond; ; pause = min(2*pause, 500*time.Millisecond) {
		request, err := t.endpoint.request(traced, call)
		if err != nil {
			return reply{err: err}
		}
		secrets := t.endpoint.secretsOf(request)
		response, err := t.client.Do(request)
		switch {
		case err == nil:
			defer response.Body.Close()
			result, err := result(response, cmp.Or(call.Spec.MaxToolOutput, defaultMaxOutput), secrets)
			transient := slices.Contains(transientStatuses, response.StatusCode) || errors.Is(err, tools.ErrOutcomeUnknown)
			return reply{result: result, err: err, transient: transient, retryAfter: text.RetryAfter(response.Header, time.Now())}
		case connected.Load():
			return reply{err: fmt.Errorf("%w: %s", tools.ErrOutcomeUnknown, secrets.describe(err)), transient: true}
		}
		if isUnreachable(err) {
			if err := bus.Pause(ctx, pause); err == nil {
				continue
			}
		}
		return reply{err: fmt.Errorf("%w: no connection to the server: %s", tools.ErrNotBegun, secrets.describe(err))}
	}
}

// statusOverloaded is not in the standard, but several APIs send it.
const statusOverloaded = 529

var transientStatuses = []int{
	http.StatusRequestTimeout, http.StatusTooEarly, http.StatusTooManyRequests, http.StatusInternalServerError,
	http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout, statusOverloaded,
}

// backoff is the pause after a try. It has jitter, so that parallel calls do not all come back together.
func backoff(try int) time.Duration {
	pause := firstBackoff << (try - 1)
	return pause + rand.N(pause/2)
}

// isUnreachable reports whether an error is transient, as from a server that is not up yet, and unlike a bad
// certificate.
func isUnreachable(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && (op.Op == "dial" || op.Op == "proxyconnect" || op.Op == "read") || errors.Is(err, io.EOF)
}

func result(response *http.Response, limit int, secrets secrets) (tools.Result, error) {
	data, err := io.ReadAll(io.LimitReader(response.Body, int64(limit)+secretRoom))
	body := strings.ToValidUTF8(string(data), "\uFFFD")
	if strings.ContainsRune(body, 0) {
		body = fmt.Sprintf("(the body is %s, and not text)", cmp.Or(response.Header.Get("Content-Type"), "binary"))
	}
	status := response.Status
	class := response.StatusCode / 100
	switch {
	case class == 2 && err != nil:
		return tools.Result{}, fmt.Errorf("%w: after the status %d: %s", tools.ErrOutcomeUnknown, response.StatusCode, secrets.describe(err))
	case class == 2:
		return tools.Result{Output: cut(cmp.Or(body, status), limit)}, nil
	case class == 3:
		body = "The redirect was not followed." // Its body would repeat the URL.
	}
	if wait := text.RetryAfter(response.Header, time.Now()); wait > 0 {
		status += fmt.Sprintf(" (retry after %s)", wait.Round(time.Second))
	}
	return tools.Result{}, errors.New(cut(strings.TrimSpace(secrets.hide(status+"\n"+body)), limit))
}

// cut shortens a text whose full length is not known. [text.Cut] would state a length.
func cut(s string, limit int) string {
	if len(s) <= limit {
		return s
	}
	return text.Prefix(s, max(limit-len(cutMarker), 0)) + cutMarker
}

// Shorter texts are common words, and hiding them would garble an error.
const (
	minSecret     = 6
	minPathSecret = 16
)

// secrets are texts to keep out of errors, in which servers often repeat a request.
type secrets []string

func secretsIn(configured *url.URL) secrets {
	password, _ := configured.User.Password()
	found := secrets{configured.Hostname(), configured.User.Username(), password}
	for segment := range strings.SplitSeq(configured.Path, "/") {
		if len(segment) >= minPathSecret {
			found = append(found, segment)
		}
	}
	for _, values := range configured.Query() {
		for _, value := range values {
			found = append(found, value, url.QueryEscape(value))
		}
	}
	return found
}

func (e *endpoint) secretsOf(request *http.Request) secrets {
	found := append(secrets{request.URL.RequestURI(), request.URL.EscapedPath()}, e.urlSecrets...)
	for name := range e.headers {
		if name != "Content-Type" && name != "Accept" {
			value := strings.TrimSpace(request.Header.Get(name))
			found = append(found, value, value[strings.LastIndexByte(value, ' ')+1:]) // Also without "Bearer".
		}
	}
	found = slices.DeleteFunc(found, func(s string) bool { return len(s) < minSecret })
	slices.SortFunc(found, func(a, b string) int { return len(b) - len(a) }) // A whole goes before its parts.
	return found
}

func (s secrets) hide(text string) string {
	for _, secret := range s {
		text = strings.ReplaceAll(text, secret, "[hidden]")
	}
	return text
}

// describe returns the text of a net/http error without the URL or the address.
func (s secrets) describe(err error) string {
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		err = urlErr.Err
	}
	if opErr, ok := errors.AsType[*net.OpError](err); ok {
		err = opErr.Err
	}
	return s.hide(err.Error())
}
