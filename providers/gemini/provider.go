// Package gemini calls Google's Gemini API.
package gemini

import (
	"cmp"
	"context"
	"sync"

	"google.golang.org/genai"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/wire"
)

// DefaultModel is a sensible model for most agents.
const DefaultModel = "gemini-3.8-flash"

// maxContinuations bounds how often one answer is resumed.
const maxContinuations = 10

// Provider is a [providers.Provider], a [providers.Checker] and a
// [providers.ImageGenerator].
type Provider struct {
	service *wire.Service
	client  func() (*genai.Client, error)
}

// New returns a provider whose options are top_k, safety_settings,
// thinking_budget, thinking_level and extra.
func New(endpoint providers.Endpoint) *Provider {
	service := wire.NewService("gemini", "https://generativelanguage.googleapis.com", endpoint)
	return &Provider{service: service, client: sync.OnceValues(func() (*genai.Client, error) {
		// The SDK takes from the environment whatever is left empty here.
		return genai.NewClient(context.Background(), &genai.ClientConfig{
			Backend:     genai.BackendGeminiAPI,
			APIKey:      cmp.Or(service.Key, "none"),
			HTTPClient:  service.Client(),
			HTTPOptions: genai.HTTPOptions{BaseURL: service.BaseURL, APIVersion: "v1beta"},
		})
	})}
}

// Check implements [providers.Checker].
func (p *Provider) Check(req providers.Request) error {
	_, err := p.options(req)
	return err
}

// Generate implements [providers.Provider]. It resumes an answer that the
// service breaks off with a continuation token.
func (p *Provider) Generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	return p.service.Forgetting(ctx, req, p.generate)
}

func (p *Provider) generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	opts, err := p.options(req)
	if err != nil {
		return events.LLMResponse{}, err
	}
	config, err := p.config(req, opts)
	if err != nil {
		return events.LLMResponse{}, err
	}
	send := func(ctx context.Context) error {
		client, err := p.client()
		if err != nil {
			return err
		}
		if req.OnDelta == nil {
			_, err = client.Models.GenerateContent(ctx, req.Model, nil, config)
			return err
		}
		for _, err = range client.Models.GenerateContentStream(ctx, req.Model, nil, config) {
			break
		}
		return err
	}

	d := &decoder{answer: wire.Answer{OnDelta: req.OnDelta}}
	for range maxContinuations + 1 {
		if err := p.service.Do(ctx, wire.Call{Send: send, Extra: opts.extra, Decoder: d, Answer: &d.answer}); err != nil {
			return d.answer.Partial(), err
		}
		if len(d.continuation) == 0 {
			return d.response(p.service.Origin(req.Model)), nil
		}
		config.ContinuationToken = d.resume()
	}
	d.finish = events.FinishLength
	return d.response(p.service.Origin(req.Model)), nil
}
