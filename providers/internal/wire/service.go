// Package wire is what the providers share: the HTTP exchange, the meaning of
// errors, and the forms of history, options and schemas that services accept.
//
// A vendor's SDK builds and authorizes each request, but the answer is read
// here. The SDKs' readers round large integers, drop fields that must go back,
// fail on keep-alives, and take a cut stream for a whole one.
package wire

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"
	"unicode"

	"github.com/keel-agents/keel/providers"
)

const (
	maxRedirects = 5
	// drainFor is how long a finished stream has to close, which keeps its
	// connection fit for the next call.
	drainFor = 50 * time.Millisecond
)

// Service is one endpoint that speaks one protocol.
type Service struct {
	// BaseURL ends in a slash.
	BaseURL string
	Key     string

	protocol    string
	base        url.URL
	mergeSystem bool
	client      http.Client
	// closesEarly is set once the server is seen to be llama.cpp, which closes
	// a connection after a stream although it promised to keep it.
	closesEarly atomic.Bool
}

// NewService returns the service at an endpoint, or at vendorURL if it names none.
func NewService(protocol, vendorURL string, endpoint providers.Endpoint) *Service {
	s := &Service{
		BaseURL:     strings.TrimRight(cmp.Or(endpoint.BaseURL, vendorURL), "/") + "/",
		Key:         strings.TrimSpace(endpoint.APIKey),
		protocol:    protocol,
		mergeSystem: endpoint.MergeSystem,
	}
	if base, err := url.Parse(s.BaseURL); err == nil {
		s.base = *base
	}
	if endpoint.HTTPClient != nil {
		s.client = *endpoint.HTTPClient
	} else if shared, ok := http.DefaultTransport.(*http.Transport); ok {
		own := shared.Clone()
		own.MaxIdleConnsPerHost = own.MaxIdleConns // there is only one host
		s.client.Transport = own
	}
	s.client.CheckRedirect = stayAtOrigin
	return s
}

// stayAtOrigin keeps the key and the prompt from following a redirect elsewhere.
func stayAtOrigin(next *http.Request, via []*http.Request) error {
	first := via[0]
	if next.URL.Scheme != first.URL.Scheme || next.URL.Host != first.URL.Host ||
		next.Method != first.Method || len(via) > maxRedirects {
		return http.ErrUseLastResponse
	}
	return nil
}

// At reports whether the service's host is in a domain.
func (s *Service) At(domain string) bool {
	return strings.HasSuffix("."+strings.ToLower(s.base.Hostname()), "."+domain)
}

// AtOpenAI reports whether the service is OpenAI's own, or Azure's copy of it.
func (s *Service) AtOpenAI() bool { return s.At("openai.com") || s.At("openai.azure.com") }

// Check reports the mistakes in an endpoint or a request that no protocol forgives.
func (s *Service) Check(req providers.Request) error {
	switch {
	case s.base.Host == "" || s.base.Scheme != "http" && s.base.Scheme != "https":
		return errors.New("base_url must be a URL that starts with http:// or https://")
	case strings.ContainsFunc(s.Key, unicode.IsControl):
		return errors.New("api_key holds a line break or another control character")
	case req.Model == "":
		return errors.New("no model is named")
	case req.MaxOutputTokens < 0:
		return fmt.Errorf("max_output_tokens is %d, and cannot be negative", req.MaxOutputTokens)
	case req.Temperature != nil && !(*req.Temperature >= 0 && *req.Temperature <= 2):
		return fmt.Errorf("temperature is %v, and must be from 0 to 2", *req.Temperature)
	}
	return nil
}

// System returns the parts of the system prompt that are to be sent.
func (s *Service) System(req providers.Request) []string {
	var parts []string
	for _, part := range req.System {
		if !Blank(part) {
			parts = append(parts, part)
		}
	}
	if s.mergeSystem && len(parts) > 1 {
		return []string{strings.Join(parts, "\n\n")}
	}
	return parts
}

// Decoder assembles one protocol's answer.
type Decoder interface {
	// Decode takes an event of a stream, or a whole answer. It returns io.EOF
	// after the last that it wants.
	Decode(frame []byte) error
	// Complete reports whether the service has said why the model stopped.
	Complete() bool
}

// Call is one request and its answer.
type Call struct {
	// Send makes the request with an SDK that was given [Service.Client].
	Send func(context.Context) error
	// Extra is merged into the request's body.
	Extra   Object
	Decoder Decoder
	Answer  *Answer
}

// Do makes a call. Its error is the context's, or a [*providers.Error].
func (s *Service) Do(ctx context.Context, call Call) error {
	x := &exchange{Call: call}
	err := call.Send(context.WithValue(ctx, exchangeKey{}, x))
	if x.made {
		err = x.err
	}
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	}
	failure, ok := errors.AsType[*providers.Error](err)
	if !ok {
		failure = Rejected("cannot make the request: %v", err)
	}
	return s.present(failure)
}

// Client returns the HTTP client for the SDK. It serves [Service.Do] alone.
func (s *Service) Client() *http.Client { return &http.Client{Transport: transport{s}} }

// exchange carries a call through the SDK to the transport, and its outcome back.
type exchange struct {
	Call
	made bool
	err  error
}

type exchangeKey struct{}

type transport struct{ service *Service }

// RoundTrip reads the answer, and leaves the SDK an empty one.
func (t transport) RoundTrip(req *http.Request) (*http.Response, error) {
	defer req.Body.Close()
	x, ok := req.Context().Value(exchangeKey{}).(*exchange)
	if !ok || x.made {
		return nil, errors.New("the SDK made a request of its own")
	}
	body, err := io.ReadAll(req.Body)
	if err != nil {
		return nil, err
	}
	x.made, x.err = true, t.service.exchange(req, merge(body, x.Extra), x.Call)
	return &http.Response{StatusCode: http.StatusNoContent, Header: http.Header{}, Body: http.NoBody, Request: req}, nil
}

func (s *Service) exchange(built *http.Request, body []byte, call Call) error {
	ctx, hangUp := context.WithCancel(built.Context())
	defer hangUp()
	req, err := http.NewRequestWithContext(ctx, built.Method, built.URL.String(), bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header = built.Header.Clone()
	if s.Key == "" {
		req.Header.Del("X-Goog-Api-Key") // genai demands a key even for a server that wants none
	}
	if s.closesEarly.Load() {
		req.Header["Idempotency-Key"] = nil // not sent; lets net/http replace a dead idle connection
	}
	res, err := s.client.Do(req)
	if err != nil {
		return s.unreachable(err)
	}
	defer res.Body.Close()
	s.closesEarly.Store(res.Header.Get("Server") == "llama.cpp")
	if res.StatusCode >= http.StatusMultipleChoices {
		return refusal(res)
	}
	if err := read(res.Body, call); err != nil {
		return err
	}
	defer time.AfterFunc(drainFor, hangUp).Stop()
	_, _ = io.Copy(io.Discard, res.Body)
	return nil
}

func (s *Service) unreachable(err error) *providers.Error {
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err // a URL can hold a secret
	}
	failure := Unavailable("cannot reach %s://%s: %v (check that the server is up, and providers.<name>.base_url)",
		s.base.Scheme, s.base.Host, err)
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted || errors.Is(err, http.ErrSchemeMismatch) {
		failure.Fault = providers.Rejected
	}
	return failure
}
