package providers

import (
	"context"
	"encoding/json"
	"iter"
	"net/http"
	"time"

	"github.com/keel-agents/keel/events"
)

// Provider calls the models of one service. It must be safe for concurrent use.
type Provider interface {
	// Generate makes one attempt, and does not retry. It stops when ctx ends.
	// A transient failure must be an [*Error] of [Unavailable], or it is not retried.
	// Beside an error, the response may hold the text and usage that came first.
	//
	// The ids of the response's calls may be empty or repeated: the loop makes
	// them unique before they come back in a request.
	Generate(ctx context.Context, req Request) (events.LLMResponse, error)
}

// Func makes a function a [Provider].
type Func func(ctx context.Context, req Request) (events.LLMResponse, error)

// Generate calls f.
func (f Func) Generate(ctx context.Context, req Request) (events.LLMResponse, error) {
	return f(ctx, req)
}

// Checker is implemented by a provider that takes options.
type Checker interface {
	// Check returns an error if the provider cannot take the request's Model,
	// Temperature, MaxOutputTokens or Options, or any Tools beside those. It does not call the service.
	Check(req Request) error
}

// Request is one call to a model.
type Request struct {
	// Model is the service's own id for the model.
	Model string
	// System is the parts of the system prompt, in order.
	System   []string
	Messages []events.Message
	Tools    []events.ToolSpec
	// OutputSchema is a JSON Schema for the final answer. A provider passes it
	// on where its service can enforce it; the caller validates the answer.
	OutputSchema json.RawMessage
	// Temperature is from 0 to 2, or nil for the service's default.
	Temperature *float64
	// MaxOutputTokens is 0 for the provider's default.
	MaxOutputTokens int
	// PDF says whether the model takes PDFs. If it is nil, the provider goes by its service.
	PDF *bool
	// Options is a JSON object of the provider's own settings.
	Options json.RawMessage
	// Compaction marks a call that asks for a summary of the conversation, and not for its next step.
	Compaction bool
	// CacheKey is the same for requests that share a prefix.
	CacheKey string
	// Run is the run that makes the call, and State is its session's state. They are
	// for middleware: no provider sends them.
	Run   events.Ref      `json:"-"`
	State json.RawMessage `json:"-"`
	// OnDelta, if set, asks for a streamed answer. The provider calls it from
	// one goroutine at a time, and not after Generate returns.
	OnDelta func(Delta)
	// OnResponse, if set, gets each HTTP response of the call as the service sent it,
	// failures included, once it has been read and before Generate returns. A call
	// that is resumed or adjusted has several. Middleware that sets it should also
	// call the one that it replaces.
	OnResponse func(RawResponse) `json:"-"`
}

// RawResponse is a service's HTTP response, for what Keel does not read: request ids, rate
// limits, citations. Keel neither stores nor logs it, and removes no secret from it.
type RawResponse struct {
	Status int
	Header http.Header
	// Body is the bytes that were read, with a stream's framing.
	Body []byte
	// Events is the JSON objects in Body: the events of a stream, or one whole answer or error.
	Events []json.RawMessage
}

// Delta is the next piece of a streamed answer. An empty one says only that the
// stream is alive.
type Delta struct {
	Text      string
	Reasoning string
	// ToolCall is set while the model writes a tool call.
	ToolCall *events.ToolCallChunk
	// Restart says that the answer begins again, and earlier deltas are void.
	// Only [Retry] sets it.
	Restart bool
}

// Endpoint says how to reach a service.
type Endpoint struct {
	// BaseURL is as the vendor's SDK takes it. Empty means the vendor's own.
	BaseURL string
	// APIKey is the key that is sent. Providers read nothing from the environment.
	APIKey string
	// APIKeyFunc, in place of APIKey, gives the key for each request, so that it can rotate.
	// It must be safe for concurrent use. Its error is shown, and the call is retried.
	APIKeyFunc func() (string, error)
	// Headers go with every request, and replace the provider's own of the same name.
	// Like the key, their values are removed from errors.
	Headers map[string]string
	// MergeSystem joins the parts of the system prompt into one block for Anthropic
	// and Gemini; the other protocols always send one. Over Chat Completions it joins
	// neighbouring prompts.
	MergeSystem bool
	// HTTPClient makes the requests, but follows no redirect to another host. By
	// default each provider has a copy of [http.DefaultTransport].
	HTTPClient *http.Client
}

// Fault is the kind of a model call's failure.
type Fault string

// The kinds of failure.
const (
	// Unavailable is transient: no connection, a cut or stalled stream, overload, a rate limit.
	Unavailable Fault = "unavailable"
	// Unauthorized is a missing or wrong key.
	Unauthorized Fault = "unauthorized"
	// QuotaExhausted means that the account has no credit left.
	QuotaExhausted Fault = "quota_exhausted"
	// UnknownModel means that the service has no such model.
	UnknownModel Fault = "unknown_model"
	// Overflow means that the request is too large: for the model's context window,
	// for the server, or for a rate limit that no wait would bring it under.
	Overflow Fault = "overflow"
	// Incomplete means that the model stopped with no answer, or for a reason that is not
	// known to mean a finished one. Each attempt is paid for, so it gets only a few retries.
	Incomplete Fault = "incomplete"
	// Rejected is any other permanent failure.
	Rejected Fault = "rejected"
)

// Error is a failed model call. It holds no secret.
type Error struct {
	Fault Fault
	// Status is the HTTP status, or 0 if there was none.
	Status int
	// Message is the service's own words, where it gave any.
	Message string
	// RetryAfter is how long the service asked to wait before a retry, or 0.
	RetryAfter time.Duration
	// MaxTokens and MaxBytes are the limit that an [Overflow] names, and Tokens is the
	// service's count of the request. Each is 0 if the service did not give it.
	MaxTokens, MaxBytes, Tokens int
	// Repairable is set on a [Rejected] that may be due to the request's messages, so a
	// shorter or plainer history is worth trying. No history helps with any other.
	Repairable bool
}

func (e *Error) Error() string { return e.Message }

// ImageGenerator is implemented by a provider whose service makes images.
type ImageGenerator interface {
	// GenerateImage makes one attempt at one image, with the service's own id for a model.
	GenerateImage(ctx context.Context, model, prompt string) (events.Attachment, error)
}

// Update is one step of a streamed call: a delta or, at the end, the response.
type Update struct {
	Delta
	// Response is set in the last update of a call that succeeds, and in no other.
	Response *events.LLMResponse
}

// Stream makes a streamed call each time that it is ranged over. It yields the
// deltas that are not empty, then either the response or an error. Leaving the
// loop cancels the call. The request's own OnDelta is not used.
func Stream(ctx context.Context, p Provider, req Request) iter.Seq2[Update, error] {
	return func(yield func(Update, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		// A provider may call OnDelta from any goroutine, but the loop's body
		// belongs in the caller's.
		deltas := make(chan Delta)
		streamed := req
		streamed.OnDelta = func(delta Delta) { deltas <- delta }
		var res events.LLMResponse
		var err error
		go func() {
			defer close(deltas)
			res, err = p.Generate(ctx, streamed)
		}()
		defer func() {
			cancel()
			for range deltas { // lets the provider return
			}
		}()

		for delta := range deltas {
			if delta != (Delta{}) && !yield(Update{Delta: delta}, nil) {
				return
			}
		}
		if err != nil {
			yield(Update{}, err)
			return
		}
		yield(Update{Response: &res}, nil)
	}
}
