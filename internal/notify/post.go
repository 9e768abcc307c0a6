package notify

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"time"

	standard "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/text"
)

const (
	// postTimeout is how long an endpoint has to answer.
	postTimeout = 30 * time.Second
	// stopGrace is how long a stop waits for an answer, so that a restart seldom repeats a message in a chat.
	stopGrace = time.Second
	// maxAnswer is how much of an answer is read, so that its connection can be used again.
	maxAnswer = 64 << 10
)

// failure is why an attempt did not succeed.
type failure struct {
	// reason is stored and logged. It has no part of the URL, nor of the answer's body, which may quote that.
	reason string
	// retryAfter is how long the endpoint asked to be left alone.
	retryAfter time.Duration
	// permanent says that only a change to the config can help.
	permanent bool
}

// post sends an event to the endpoint once. It returns nil if the endpoint has taken it.
func (w *worker) post(ctx context.Context, id string, event events.Event) *failure {
	ctx, cancel := attemptContext(ctx)
	defer cancel()
	link := ""
	if w.opts.PublicURL != "" {
		link = w.opts.PublicURL + "/#/runs/" + event.Run
	}
	req, err := w.endpoint.Load().request(ctx, id, event, link)
	if err != nil {
		return &failure{reason: err.Error(), permanent: true}
	}
	resp, err := w.client.Do(req)
	if err != nil {
		return &failure{reason: describe(err)}
	}
	defer resp.Body.Close()
	_, _ = io.CopyN(io.Discard, resp.Body, maxAnswer) // Only the status counts.
	if resp.StatusCode/100 == 2 {
		return nil
	}
	reason := strings.TrimSpace(fmt.Sprintf("the endpoint answered %d %s", resp.StatusCode, http.StatusText(resp.StatusCode)))
	if resp.StatusCode/100 == 3 {
		reason += "; redirects are not followed, so put the final URL in the config"
	}
	return &failure{reason: reason, retryAfter: text.RetryAfter(resp.Header, time.Now())}
}

// attemptContext ends after [postTimeout], or [stopGrace] after the context of the worker.
func attemptContext(worker context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(worker), postTimeout)
	unwatch := context.AfterFunc(worker, func() { time.AfterFunc(stopGrace, cancel) })
	return ctx, func() { unwatch(); cancel() }
}

// request returns an event's request, signed with the present time.
func (e *Endpoint) request(ctx context.Context, id string, event events.Event, link string) (*http.Request, error) {
	body, mediaType, err := e.render(event, link)
	if err != nil {
		return nil, fmt.Errorf("correct the endpoint's body, and retry: %w", err)
	}
	// An endpoint that leads back to a trigger must not start an endless loop.
	ctx = chain.With(ctx, chain.NewLink(cmp.Or(event.TriggerChain, event.Run), event.TriggerDepth))
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, e.url.String(), bytes.NewReader(body))
	if err != nil {
		return nil, errors.New("the endpoint's URL is malformed") // The error would quote it.
	}
	chain.Inject(ctx, req.Header)
	now := time.Now()
	req.Header.Set("Content-Type", mediaType)
	req.Header.Set("User-Agent", "Keel")
	req.Header.Set(standard.HeaderWebhookID, id)
	req.Header.Set(standard.HeaderWebhookTimestamp, strconv.FormatInt(now.Unix(), 10))
	if e.signer == nil {
		return req, nil
	}
	signature, err := e.signer.Sign(id, now, body)
	req.Header.Set(standard.HeaderWebhookSignature, signature)
	return req, err
}

// describe says why a request got no answer. It does not quote the error, which has the URL or its
// host. For services such as Slack, whoever knows that can post.
func describe(err error) string {
	if _, ok := errors.AsType[*net.DNSError](err); ok {
		return "the endpoint's host name does not resolve"
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return "the endpoint's TLS certificate has expired, is not trusted, or is for another name"
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return "cannot reach the endpoint: " + errno.Error()
	}
	if failed, ok := errors.AsType[net.Error](err); ok && failed.Timeout() {
		return "the endpoint did not answer in time"
	}
	if errors.Is(err, http.ErrSchemeMismatch) {
		return "the endpoint speaks plain HTTP, and its URL begins with https://"
	}
	return "the connection ended without an HTTP answer"
}
