// Package openaichat calls services that speak OpenAI's Chat Completions
// protocol: OpenAI, DeepSeek, Qwen, OpenRouter, Ollama, llama.cpp and vLLM.
package openaichat

import (
	"context"

	sdk "github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/images"
	"github.com/keel-agents/keel/providers/internal/wire"
)

// Sensible models for the presets.
const (
	DeepSeekModel = "deepseek-flash"
	QwenModel     = "qwen-plus"
)

// Provider is a [providers.Provider], a [providers.Checker] and a
// [providers.ImageGenerator].
type Provider struct{ chat }

// Preset is a [providers.Provider] and a [providers.Checker] for one vendor. It
// is no [providers.ImageGenerator], so that a registry refuses it at start-up.
type Preset struct{ chat }

type chat struct {
	dialect     dialect
	service     *wire.Service
	completions sdk.ChatCompletionService
	// mergeUsers suits the chat templates that take one system message, since
	// they also want the roles to alternate.
	mergeUsers bool
}

// New returns a provider for OpenAI, or for the compatible server at the
// endpoint. Its options are reasoning_effort and extra.
func New(endpoint providers.Endpoint) *Provider {
	return &Provider{newChat(standard, "https://api.openai.com/v1", endpoint)}
}

// DeepSeek returns a provider for DeepSeek. Its options are thinking,
// reasoning_effort and extra.
func DeepSeek(endpoint providers.Endpoint) *Preset {
	return &Preset{newChat(deepSeek, "https://api.deepseek.com", endpoint)}
}

// Qwen returns a provider for Alibaba's DashScope. Its options are thinking,
// thinking_budget, search and extra.
func Qwen(endpoint providers.Endpoint) *Preset {
	return &Preset{newChat(qwen, "https://dashscope.aliyuncs.com/compatible-mode/v1", endpoint)}
}

func newChat(d dialect, vendorURL string, endpoint providers.Endpoint) chat {
	service := wire.NewService(string(d), vendorURL, endpoint)
	return chat{
		dialect:    d,
		service:    service,
		mergeUsers: endpoint.MergeSystem,
		// Unlike a whole client, a lone service reads no environment.
		completions: sdk.NewChatCompletionService(
			option.WithBaseURL(service.BaseURL),
			option.WithAPIKey(service.Key),
			option.WithHTTPClient(service.Client()),
			option.WithMaxRetries(0),
		),
	}
}

// GenerateImage implements [providers.ImageGenerator], with the Images API.
func (p *Provider) GenerateImage(ctx context.Context, model, prompt string) (events.Attachment, error) {
	return images.Generate(ctx, p.service, p.completions.Options, model, prompt)
}

// Check implements [providers.Checker].
func (p *chat) Check(req providers.Request) error {
	_, err := p.options(req)
	return err
}

// Generate implements [providers.Provider].
func (p *chat) Generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	return p.service.Forgetting(ctx, req, p.generate)
}

func (p *chat) generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	opts, err := p.options(req)
	if err != nil {
		return events.LLMResponse{}, err
	}
	params, err := p.params(req, opts)
	if err != nil {
		return events.LLMResponse{}, err
	}
	send := func(ctx context.Context) error {
		if p.streams(req, opts) {
			return p.completions.NewStreaming(ctx, params).Err()
		}
		_, err := p.completions.New(ctx, params)
		return err
	}
	d := &decoder{answer: wire.Answer{OnDelta: req.OnDelta}}
	if err := p.service.Do(ctx, wire.Call{Send: send, Extra: opts.extra, Decoder: d, Answer: &d.answer}); err != nil {
		return d.answer.Partial(), err
	}
	return d.response(p.service.Origin(req.Model)), nil
}
