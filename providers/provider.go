// Package providers is the interface to language models. The implementations are
// in its subpackages, and need no NATS server.
package providers

import (
	"context"
	"encoding/json"
	"net/http"

	"github.com/keel-agents/keel/events"
)

// Provider calls the models of one service. It must be safe for concurrent use.
type Provider interface {
	// Generate makes one attempt, and does not retry. It stops when ctx ends.
	// A failure that may pass must be an [*Error]; any other error is final.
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
	// Check says, without calling the service, why it cannot take the request's
	// Model, Temperature, MaxOutputTokens and Options.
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
	Temperature  *float64
	// MaxOutputTokens is 0 for the provider's default.
	MaxOutputTokens int
	// Options is a JSON object of the provider's own settings.
	Options json.RawMessage
	// Compaction marks a call that asks for a summary of the conversation, and not for its next step.
	Compaction bool
	// CacheKey is the same for requests that share a prefix.
	CacheKey string
	// Run and State, its session's, are for middleware. No provider sends them.
	Run   events.Ref      `json:"-"`
	State json.RawMessage `json:"-"`
	// OnDelta, if set, asks for a streamed answer. The provider calls it from
	// one goroutine at a time, and not after Generate returns.
	OnDelta func(Delta)
}

// Delta is the next piece of a streamed answer. An empty one says only that the
// stream is alive, as it is while the model writes a tool call.
type Delta struct {
	Text      string
	Reasoning string
	// Restart says that the answer begins again, and earlier deltas are void.
	// Only [Retry] sets it.
	Restart bool
}

// Endpoint says how to reach a service.
type Endpoint struct {
	// BaseURL is as the vendor's SDK takes it. Empty means the vendor's own.
	BaseURL string
	// APIKey is the only credential that is sent. Providers read nothing from
	// the environment.
	APIKey string
	// MergeSystem joins the parts of the system prompt into one message.
	MergeSystem bool
	// HTTPClient is optional.
	HTTPClient *http.Client
}
