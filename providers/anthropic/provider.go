// Package anthropic calls Anthropic's Messages API, over plain HTTP.
//
// Begin with [New] and [Provider.Generate]. request.go builds a request, and
// response.go assembles the answer.
package anthropic

import (
	"context"
	"net/http"
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/llm"
)

// DefaultModel is a sensible model for most agents.
const DefaultModel = "claude-sonnet-5-5"

const (
	apiVersion   = "2026-10-21"
	fastModeBeta = "fast-mode-2026-02-01"
	// maxPauses bounds how often one answer is resumed after pause_turn.
	maxPauses = 10
)

// Provider is a [providers.Provider] and a [providers.Checker].
type Provider struct {
	service *llm.Service
}

// New returns a provider whose options are thinking, thinking_budget, effort,
// speed and extra.
func New(endpoint providers.Endpoint) *Provider {
	return &Provider{service: llm.NewService("anthropic", "https://api.anthropic.com", endpoint)}
}

// Check implements [providers.Checker].
func (p *Provider) Check(req providers.Request) error {
	_, err := p.options(req)
	return err
}

// Generate implements [providers.Provider]. It resumes a turn that the service
// pauses while it runs tools of its own.
func (p *Provider) Generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	return p.service.RetryWithoutState(ctx, req, p.generate)
}

func (p *Provider) generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	opts, err := p.options(req)
	if err != nil {
		return events.LLMResponse{}, err
	}
	body, prefix, err := p.request(req, opts)
	if err != nil {
		return events.LLMResponse{}, err
	}
	header := http.Header{"Anthropic-Version": {apiVersion}}
	if opts.speed == "fast" {
		header.Set("Anthropic-Beta", fastModeBeta)
	}

	d := &decoder{answer: llm.Answer{OnDelta: req.OnDelta}}
	history := body.Messages
	for range maxPauses + 1 {
		post := llm.Request{Path: "v1/messages", Header: header, Body: llm.Merge(llm.JSON(body), opts.extra)}
		if err := p.service.Post(ctx, post, d, &d.answer); err != nil {
			return d.answer.Partial(), err
		}
		if d.stop != "pause_turn" {
			return d.response(p.service.Origin(req.Model), prefix), nil
		}
		body.Messages = append(slices.Clip(history), message{Role: "assistant", Content: storedBlocks(d.resume())})
	}
	return d.answer.Partial(), llm.Rejected("the service paused the turn more than %d times", maxPauses)
}
