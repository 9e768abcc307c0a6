// Package llm is what the vendors' packages share: the HTTP client, the reading
// of answers, the classification of errors, and the forms of history, options
// and schemas that services accept.
//
// Begin with [Service.Call], which wraps each provider's Generate, and [History].
// A provider with no SDK then calls [Service.Post]. A provider with an SDK
// gives it the service as its HTTP client, has it read the body that [EventStream]
// makes, and passes the outcome to [Service.Result].
package llm

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel/internal/cache"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/catalog"
)

const (
	maxRedirects = 5
	// The bounds on reading what follows a finished answer. A connection can be
	// reused only if its body was read to the end.
	maxDrainTime  = 50 * time.Millisecond
	maxDrainBytes = 1 << 20
)

// Service is one endpoint that speaks one protocol. It is safe for concurrent use.
type Service struct {
	// BaseURL ends in a slash. It has no query, which the SDKs would drop: [Service.Do] adds that.
	BaseURL string

	protocol    string
	base        url.URL
	credentials *credentials
	mergeSystem bool
	client      http.Client
	// quirks has what each model was found to need.
	quirks *cache.Cache[string, quirk]
	// closesEarly is set once the server is seen to be llama.cpp, which closes
	// a connection after a stream although it promised to keep it.
	closesEarly atomic.Bool
}

// NewService returns the service at an endpoint, or at vendorURL if the endpoint
// has no URL. [Service.Check] reports a malformed endpoint.
func NewService(protocol, vendorURL string, endpoint providers.Endpoint) *Service {
	root, query, _ := strings.Cut(cmp.Or(endpoint.BaseURL, vendorURL), "?")
	s := &Service{
		BaseURL:     strings.TrimRight(root, "/") + "/",
		credentials: newCredentials(endpoint, query),
		quirks:      cache.New[string, quirk](64 << 10),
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

// Check reports the mistakes in an endpoint or a request that no protocol allows.
func (s *Service) Check(req providers.Request) error {
	switch {
	case s.base.Host == "" || s.base.Scheme != "http" && s.base.Scheme != "https":
		return errors.New("base_url must be a URL that starts with http:// or https://")
	case req.Model == "":
		return errors.New("no model is named")
	case req.MaxOutputTokens < 0:
		return fmt.Errorf("max_output_tokens is %d, and cannot be negative", req.MaxOutputTokens)
	case req.Temperature != nil && !(*req.Temperature >= 0 && *req.Temperature <= 2):
		return fmt.Errorf("temperature is %v, and must be from 0 to 2", *req.Temperature)
	}
	return cmp.Or(s.credentials.check(), checkKnown(req))
}

// checkKnown reports a setting that the model table says is refused, in any protocol.
func checkKnown(req providers.Request) error {
	model, known := catalog.Lookup(req.Model)
	if known && req.MaxOutputTokens > model.Output {
		return fmt.Errorf("max_output_tokens is %d, and %s takes at most %d", req.MaxOutputTokens, model.ID, model.Output)
	}
	options, _ := AsObject(req.Options)
	for name, refused := range model.Refuses {
		if strings.EqualFold(strings.Trim(string(options[name]), `"`), refused) {
			return fmt.Errorf("option %s: %s does not take %s; remove it", name, model.ID, refused)
		}
	}
	return nil
}

// System returns the parts of the system prompt that are not blank, joined into
// one if the endpoint asks for that.
func (s *Service) System(req providers.Request) []string {
	parts := slices.DeleteFunc(slices.Clone(req.System), Blank)
	if s.mergeSystem && len(parts) > 1 {
		return []string{strings.Join(parts, "\n\n")}
	}
	return parts
}

// Request is a POST of JSON.
type Request struct {
	// Path is relative to the service's BaseURL.
	Path string
	// Header is optional, and is sent beside the credentials and the content type.
	Header http.Header
	Body   json.RawMessage
}

// Decoder assembles one protocol's answer.
type Decoder interface {
	// Decode takes an event of a stream, or a whole answer. It returns io.EOF
	// after the last event that it needs.
	Decode(event []byte) error
	// Complete reports whether the service has said why the model stopped.
	Complete() bool
}

// Post sends a request, and decodes the events of the response into answer.
// It fails as [Service.Result] does.
func (s *Service) Post(ctx context.Context, req Request, decoder Decoder, answer *Answer) error {
	err := s.post(ctx, req, decoder, answer)
	return s.Result(ctx, err, decoder.Complete())
}

func (s *Service) post(ctx context.Context, r Request, decoder Decoder, answer *Answer) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, s.base.JoinPath(r.Path).String(), bytes.NewReader(r.Body))
	if err != nil {
		return err
	}
	maps.Copy(req.Header, r.Header)
	req.Header.Set("Content-Type", "application/json")
	req.Header.Set("Accept", "application/json")
	req.Header.Set("User-Agent", "keel")
	res, err := s.Do(req)
	if err != nil {
		return err
	}
	defer res.Body.Close()

	for event, failure := range Events(res.Body) {
		if event != nil { // even beside a failure, which can come with usage
			err = answer.Receive(func() error { return decoder.Decode(event) })
		}
		if failure != nil || err != nil {
			return cmp.Or(failure, err)
		}
	}
	return nil
}

// Do sends a request once, with the credentials. It returns a response only for a status
// of 2xx, and otherwise a [*providers.Error]. It reads the errors for the SDKs too, since
// theirs lose Retry-After or any body that is not in the vendor's own form.
func (s *Service) Do(req *http.Request) (*http.Response, error) {
	key, err := s.credentials.key()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(req.Context())
	req = req.Clone(ctx)
	s.credentials.authorize(req, s.protocol, key)
	if s.closesEarly.Load() {
		req.Header["Idempotency-Key"] = nil // not sent; lets net/http replace a dead idle connection
	}
	res, err := s.client.Do(req)
	if err != nil {
		cancel()
		return nil, s.unreachable(err)
	}
	s.closesEarly.Store(res.Header.Get("Server") == "llama.cpp")
	res.Body = drainedBody{res.Body, cancel}
	record(ctx, res)
	if res.StatusCode < http.StatusMultipleChoices {
		return res, nil
	}
	defer res.Body.Close()
	failure := statusError(res, req.ContentLength)
	if failure.Fault == providers.Unauthorized {
		if now, _ := s.credentials.key(); now != key {
			failure.Fault = providers.Unavailable // The key rotated meanwhile, so a retry has the new one.
		}
	}
	return nil, failure
}

func (s *Service) unreachable(err error) *providers.Error {
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err // a URL can hold a secret
	}
	failure := Unavailable("cannot reach %s://%s: %v (check that the server is up, and providers.<name>.base_url)",
		s.base.Scheme, s.base.Host, err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	if untrusted || errors.Is(err, http.ErrSchemeMismatch) {
		failure.Fault = providers.Rejected
	}
	return failure
}

// drainedBody is read to its end when it is closed, so that the connection can be
// reused. If the server holds the stream open, the request is cancelled instead.
type drainedBody struct {
	io.ReadCloser
	cancel context.CancelFunc
}

func (b drainedBody) Close() error {
	defer b.cancel()
	deadline := time.AfterFunc(maxDrainTime, b.cancel)
	defer deadline.Stop()
	_, _ = io.CopyN(io.Discard, b.ReadCloser, maxDrainBytes)
	return b.ReadCloser.Close()
}

// Result returns the error of a request, given the error that ended the reading of
// its answer and whether the service had said why the model stopped. That is nil,
// the context's error, or a [*providers.Error] that is safe to show.
func (s *Service) Result(ctx context.Context, err error, complete bool) error {
	ended := err == nil || errors.Is(err, io.EOF)
	broken := errors.Is(err, errBrokeOff)
	if complete && (ended || broken) {
		return nil
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	failure, classified := errors.AsType[*providers.Error](err)
	switch {
	case classified:
	case ended: // no protocol tells a cut stream from a whole one in any other way
		failure = Unavailable("the answer ended before the model had finished")
	case broken:
		failure = Unavailable("%v", err)
	default:
		failure = Rejected("cannot make the request: %v", err)
	}
	return s.sanitize(failure)
}
