// Package openaichat calls services that speak OpenAI's Chat Completions
// protocol: OpenAI, DeepSeek, Qwen, OpenRouter, Ollama, llama.cpp and vLLM.
//
// It uses plain HTTP, because most of these servers depart from the protocol in
// ways that OpenAI's SDK drops or refuses. Begin with [New] and
// [Provider.Generate]. request.go builds a request, and response.go assembles
// the answer.
package openaichat

import (
	"context"
	"errors"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/catalog"
	"github.com/keel-agents/keel/providers/internal/llm"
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
	dialect dialect
	service *llm.Service
	// mergeUsers joins neighbouring prompts, where a note would otherwise go between.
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
	return chat{dialect: d, service: llm.NewService(string(d), vendorURL, endpoint), mergeUsers: endpoint.MergeSystem}
}

// GenerateImage implements [providers.ImageGenerator], with the Images API.
func (p *Provider) GenerateImage(ctx context.Context, model, prompt string) (events.Attachment, error) {
	return p.service.GenerateImage(ctx, model, prompt)
}

// Check implements [providers.Checker].
func (p *chat) Check(req providers.Request) error {
	_, err := p.options(req)
	return err
}

// Generate implements [providers.Provider].
func (p *chat) Generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	return p.service.Call(ctx, req, p.generate)
}

func (p *chat) generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	opts, err := p.options(req)
	if err != nil {
		return events.LLMResponse{}, err
	}
	body, err := p.request(req, opts)
	if err != nil {
		return events.LLMResponse{}, err
	}
	post := llm.Request{Path: "chat/completions", Body: llm.Merge(llm.JSON(body), opts.extra)}
	d := &decoder{answer: llm.Answer{OnDelta: req.OnDelta}}
	if err := p.service.Post(ctx, post, d, &d.answer); err != nil {
		return d.answer.Partial(), err
	}
	return d.response(p.service.Origin(req.Model))
}

// dialect is a vendor's variant of the protocol.
type dialect string

const (
	standard dialect = "openai-chat"
	deepSeek dialect = "deepseek"
	qwen     dialect = "qwen"
)

type options struct {
	effort           string
	thinking, search llm.Toggle
	thinkingBudget   *int32
	extra            llm.Object
}

func (p *chat) options(req providers.Request) (options, error) {
	var o options
	known := llm.Options{"extra": llm.Extra(&o.extra)}
	switch p.dialect {
	case standard:
		known["reasoning_effort"] = llm.Effort(&o.effort)
	case deepSeek:
		known["reasoning_effort"] = llm.Effort(&o.effort)
		known["thinking"] = llm.Switch(&o.thinking)
	case qwen:
		known["thinking"] = llm.Switch(&o.thinking)
		known["thinking_budget"] = llm.Count(&o.thinkingBudget, 1)
		known["search"] = llm.Switch(&o.search)
	}
	if err := errors.Join(p.service.Check(req), known.Parse(req.Options)); err != nil {
		return o, err
	}
	model, _ := catalog.Lookup(req.Model)
	if err := model.CheckReasoning(o.effort, req.Temperature); err != nil && p.reachesOpenAI(req.Model) {
		return o, err
	}
	// A gateway may pass the request on to the Responses API, which takes it.
	if err := model.CheckChatTools(o.effort); err != nil && len(req.Tools) > 0 && p.service.AtOpenAI() {
		return o, err
	}
	switch {
	case p.dialect == deepSeek && o.thinking == llm.On && req.Temperature != nil:
		return o, errors.New("temperature has no effect while DeepSeek thinks: remove it, or set the option thinking to false")
	case o.thinking == llm.Off && o.thinkingBudget != nil:
		return o, errors.New("option thinking_budget has no effect while thinking is false")
	case o.thinkingBudget != nil:
		o.thinking = llm.On // or a model that does not think by default ignores the budget
	}
	return o, nil
}
