// Package openai calls OpenAI's Responses API. It stores nothing there: each
// request carries the whole conversation, encrypted reasoning included.
package openai

import (
	"context"
	"errors"

	"github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/responses"
	"github.com/openai/openai-go/v3/shared"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/images"
	"github.com/keel-agents/keel/providers/internal/wire"
)

// DefaultModel is a sensible model for most agents.
const DefaultModel = "gpt-6.2-sol"

// Provider is a [providers.Provider], a [providers.Checker] and a
// [providers.ImageGenerator].
type Provider struct {
	service   *wire.Service
	responses responses.ResponseService
}

// New returns a provider whose options are reasoning_effort, reasoning_summary,
// web_search and extra.
func New(endpoint providers.Endpoint) *Provider {
	service := wire.NewService("openai", "https://api.openai.com/v1", endpoint)
	return &Provider{
		service: service,
		// Unlike a whole client, a lone service reads no environment.
		responses: responses.NewResponseService(
			option.WithBaseURL(service.BaseURL),
			option.WithAPIKey(service.Key),
			option.WithHTTPClient(service.Client()),
			option.WithMaxRetries(0),
		),
	}
}

type options struct {
	reasoning shared.ReasoningParam
	webSearch wire.Toggle
	extra     wire.Object
}

func (p *Provider) options(req providers.Request) (options, error) {
	var o options
	err := wire.Options{
		"reasoning_effort":  wire.Effort(&o.reasoning.Effort),
		"reasoning_summary": wire.Choice(&o.reasoning.Summary, "auto", "concise", "detailed"),
		"web_search":        wire.Switch(&o.webSearch),
		"extra":             wire.Extra(&o.extra),
	}.Parse(req.Options)
	return o, errors.Join(p.service.Check(req), err)
}

// GenerateImage implements [providers.ImageGenerator], with the Images API.
func (p *Provider) GenerateImage(ctx context.Context, model, prompt string) (events.Attachment, error) {
	return images.Generate(ctx, p.service, p.responses.Options, model, prompt)
}

// Check implements [providers.Checker].
func (p *Provider) Check(req providers.Request) error {
	_, err := p.options(req)
	return err
}

// Generate implements [providers.Provider].
func (p *Provider) Generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	return p.service.Forgetting(ctx, req, p.generate)
}

func (p *Provider) generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	opts, err := p.options(req)
	if err != nil {
		return events.LLMResponse{}, err
	}
	params, err := p.params(req, opts)
	if err != nil {
		return events.LLMResponse{}, err
	}
	send := func(ctx context.Context) error {
		if req.OnDelta != nil {
			return p.responses.NewStreaming(ctx, params).Err()
		}
		_, err := p.responses.New(ctx, params)
		return err
	}
	d := &decoder{answer: wire.Answer{OnDelta: req.OnDelta}}
	if err := p.service.Do(ctx, wire.Call{Send: send, Extra: opts.extra, Decoder: d, Answer: &d.answer}); err != nil {
		return d.answer.Partial(), err
	}
	return d.response(p.service.Origin(req.Model)), nil
}
