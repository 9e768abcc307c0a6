// Package anthropic calls Anthropic's Messages API.
package anthropic

import (
	"context"
	"slices"

	sdk "github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/anthropics/anthropic-sdk-go/v2/option"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/wire"
)

// DefaultModel is a sensible model for most agents.
const DefaultModel = "claude-sonnet-5-5"

// maxPauses bounds how often one answer is resumed after pause_turn.
const maxPauses = 10

// Provider is a [providers.Provider] and a [providers.Checker].
type Provider struct {
	service *wire.Service
	client  sdk.Client
}

// New returns a provider whose options are thinking, thinking_budget, effort,
// speed and extra.
func New(endpoint providers.Endpoint) *Provider {
	service := wire.NewService("anthropic", "https://api.anthropic.com", endpoint)
	opts := []option.RequestOption{
		option.WithBaseURL(service.BaseURL),
		option.WithHTTPClient(service.Client()),
		option.WithMaxRetries(0),
		option.WithoutOpenTelemetry(),
	}
	if service.Key != "" {
		opts = append(opts, option.WithAPIKey(service.Key))
	}
	// NewClient would look for credentials in the environment and on disk.
	return &Provider{service: service, client: sdk.Client{Options: opts}}
}

// Check implements [providers.Checker].
func (p *Provider) Check(req providers.Request) error {
	_, err := p.options(req)
	return err
}

// Generate implements [providers.Provider]. It resumes a turn that the service
// pauses while it runs tools of its own.
func (p *Provider) Generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	return p.service.Forgetting(ctx, req, p.generate)
}

func (p *Provider) generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	opts, err := p.options(req)
	if err != nil {
		return events.LLMResponse{}, err
	}
	params, prefix, err := p.params(req, opts)
	if err != nil {
		return events.LLMResponse{}, err
	}
	var sendOpts []option.RequestOption
	if req.OnDelta != nil {
		sendOpts = append(sendOpts, option.WithJSONSet("stream", true))
	}
	if opts.speed == sdk.MessageNewParamsSpeedFast {
		sendOpts = append(sendOpts, option.WithHeader("anthropic-beta", "fast-mode-2026-02-01"))
	}
	// Messages.New would refuse a high max_tokens, and print warnings.
	send := func(ctx context.Context) error { return p.client.Post(ctx, "v1/messages", params, nil, sendOpts...) }

	d := &decoder{answer: wire.Answer{OnDelta: req.OnDelta}}
	history := params.Messages
	for range maxPauses + 1 {
		if err := p.service.Do(ctx, wire.Call{Send: send, Extra: opts.extra, Decoder: d, Answer: &d.answer}); err != nil {
			return d.answer.Partial(), err
		}
		if d.stop != "pause_turn" {
			return d.response(p.service.Origin(req.Model), prefix), nil
		}
		params.Messages = append(slices.Clip(history), sdk.NewAssistantMessage(rawBlocks(d.resume())...))
	}
	return d.answer.Partial(), wire.Rejected("the service paused the turn more than %d times", maxPauses)
}
