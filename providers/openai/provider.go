// Package openai calls OpenAI's Responses API with the openai-go SDK. It stores
// nothing there: each request carries the whole conversation, encrypted reasoning
// included.
//
// Begin with [New] and [Provider.Generate]. request.go builds a request, and
// response.go assembles the answer.
package openai

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"

	"github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/packages/ssestream"
	"github.com/openai/openai-go/v3/responses"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/llm"
	"github.com/keel-agents/keel/providers/settings"
)

// DefaultModel is a sensible model for most agents.
const DefaultModel = settings.OpenAIModel

// Provider is a [providers.Provider], a [providers.Checker] and a
// [providers.ImageGenerator].
type Provider struct {
	service   *llm.Service
	responses responses.ResponseService
}

// New returns a provider whose options are reasoning_effort, reasoning_summary,
// web_search and extra.
func New(endpoint providers.Endpoint) *Provider {
	service := llm.NewService("openai", settings.OpenAIURL, endpoint)
	return &Provider{
		service: service,
		// Unlike openai.Client, one service reads no environment. It also keeps the
		// SDK's root package, which is three times as large, out of the build.
		responses: responses.NewResponseService(
			option.WithBaseURL(service.BaseURL),
			option.WithHTTPClient(service),
			option.WithMiddleware(asEventStream),
			option.WithMaxRetries(0),
		),
	}
}

// GenerateImage implements [providers.ImageGenerator], with the Images API.
func (p *Provider) GenerateImage(ctx context.Context, model, prompt string) (events.Attachment, error) {
	return p.service.GenerateImage(ctx, model, prompt)
}

// Check implements [providers.Checker].
func (p *Provider) Check(req providers.Request) error {
	_, err := p.options(req)
	return err
}

func (p *Provider) options(req providers.Request) (settings.OpenAI, error) {
	opts, err := settings.ParseOpenAI(req)
	return opts, errors.Join(p.service.Check(req), err)
}

// Generate implements [providers.Provider].
func (p *Provider) Generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	return p.service.Call(ctx, req, p.generate)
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
	stream := p.send(ctx, params, req.OnDelta != nil, option.WithMiddleware(withExtra(opts.Extra)))
	defer stream.Close()

	d := &decoder{answer: llm.Answer{OnDelta: req.OnDelta}}
	err = d.read(stream)
	if err := p.service.Result(ctx, err, d.finish != ""); err != nil {
		return d.answer.Partial(), err
	}
	return d.response(p.service.Origin(req.Model)), nil
}

type eventStream = ssestream.Stream[responses.ResponseStreamEventUnion]

// send makes the request. An answer that was asked for whole is read as a stream
// too, since a compatible server may send one regardless.
func (p *Provider) send(ctx context.Context, params responses.ResponseNewParams, streamed bool, extra option.RequestOption) *eventStream {
	if streamed {
		return p.responses.NewStreaming(ctx, params, extra)
	}
	var res *http.Response
	_, err := p.responses.New(ctx, params, extra, option.WithResponseBodyInto(&res))
	return ssestream.NewStream[responses.ResponseStreamEventUnion](ssestream.NewDecoder(res), err)
}

// asEventStream is middleware that gives the SDK any answer as a standard event
// stream of bounded size, whatever framing the server used.
func asEventStream(req *http.Request, next option.MiddlewareNext) (*http.Response, error) {
	res, err := next(req)
	if err != nil {
		return nil, err
	}
	res.Body = llm.EventStream(llm.Events(res.Body), res.Body)
	return res, nil
}

// withExtra returns middleware that merges the option extra into a request's body.
// The SDK's own options can set a field, but not merge objects.
func withExtra(extra llm.Object) option.Middleware {
	return func(req *http.Request, next option.MiddlewareNext) (*http.Response, error) {
		if len(extra) == 0 {
			return next(req)
		}
		body, err := io.ReadAll(req.Body)
		if err != nil {
			return nil, err
		}
		merged, err := http.NewRequestWithContext(req.Context(), req.Method, req.URL.String(), bytes.NewReader(llm.Merge(body, extra)))
		if err != nil {
			return nil, err
		}
		merged.Header = req.Header
		return next(merged)
	}
}
