// Package gemini calls Google's Gemini API with the genai SDK.
//
// Begin with [New] and [Provider.Generate]. request.go builds a request,
// response.go assembles the answer, and transport.go is the SDK's HTTP client.
package gemini

import (
	"context"
	"errors"
	"iter"
	"net/http"
	"strings"
	"sync"

	"google.golang.org/genai"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/llm"
	"github.com/keel-agents/keel/providers/settings"
)

// DefaultModel is a sensible model for most agents.
const DefaultModel = settings.GeminiModel

// maxContinuations bounds how often one answer is resumed.
const maxContinuations = 10

// Provider is a [providers.Provider], a [providers.Checker] and a
// [providers.ImageGenerator].
type Provider struct {
	service *llm.Service
	client  func() (*genai.Client, error)
}

// New returns a provider whose options are top_k, safety_settings,
// thinking_budget, thinking_level and extra.
func New(endpoint providers.Endpoint) *Provider {
	service := llm.NewService("gemini", settings.GeminiURL, endpoint)
	return &Provider{service: service, client: sync.OnceValues(func() (*genai.Client, error) {
		// The SDK takes from the environment whatever is left empty here.
		return genai.NewClient(context.Background(), &genai.ClientConfig{
			Backend:     genai.BackendGeminiAPI,
			APIKey:      "none", // The service replaces it.
			HTTPClient:  &http.Client{Transport: transport{service}},
			HTTPOptions: genai.HTTPOptions{BaseURL: service.BaseURL, APIVersion: "v1beta"},
		})
	})}
}

// Check implements [providers.Checker].
func (p *Provider) Check(req providers.Request) error {
	_, err := p.options(req)
	return err
}

func (p *Provider) options(req providers.Request) (settings.Gemini, error) {
	opts, err := settings.ParseGemini(req)
	return opts, errors.Join(p.service.Check(req), err)
}

// Generate implements [providers.Provider]. It resumes an answer that the
// service breaks off with a continuation token.
func (p *Provider) Generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	return p.service.Call(ctx, req, p.generate)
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
	d := &decoder{answer: llm.Answer{OnDelta: req.OnDelta}}
	for range maxContinuations + 1 {
		if err := p.call(ctx, req.Model, nil, config, d); err != nil {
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

// call makes one request, which is streamed if the answer has an OnDelta, and
// decodes the response. It fails as [llm.Service.Result] does.
func (p *Provider) call(ctx context.Context, model string, contents []*genai.Content, config *genai.GenerateContentConfig, d *decoder) error {
	client, err := p.client()
	if err != nil {
		return p.service.Result(ctx, err, false)
	}
	// The SDK would continue without a bound, and send a broken stream again.
	config.AutomaticContinuation = new(false)
	ctx, body := withBodyStatus(ctx)
	var responses iter.Seq2[*genai.GenerateContentResponse, error]
	if d.answer.OnDelta != nil {
		responses = client.Models.GenerateContentStream(ctx, model, contents, config)
	} else {
		responses = func(yield func(*genai.GenerateContentResponse, error) bool) {
			yield(client.Models.GenerateContent(ctx, model, contents, config))
		}
	}
	for res, err := range responses {
		if err == nil {
			err = d.answer.Receive(func() error { return d.decode(res) })
		} else if body.received {
			err = llm.Malformed(err)
		}
		if err != nil {
			return p.service.Result(ctx, err, false)
		}
	}
	return p.service.Result(ctx, body.err, d.finish != "")
}

// GenerateImage implements [providers.ImageGenerator], with a Gemini model that
// makes images. Imagen has another API.
func (p *Provider) GenerateImage(ctx context.Context, model, prompt string) (events.Attachment, error) {
	if err := p.service.Check(providers.Request{Model: model}); err != nil {
		return events.Attachment{}, err
	}
	// With text allowed, a model that declines can say why.
	config := &genai.GenerateContentConfig{ResponseModalities: []string{string(genai.ModalityText), string(genai.ModalityImage)}}
	var d decoder
	if err := p.call(ctx, model, genai.Text(prompt), config, &d); err != nil {
		return events.Attachment{}, err
	}
	if d.image == nil || d.finish == events.FinishFiltered {
		why := strings.TrimSuffix("the model made no image ("+d.why+"): "+d.answer.Partial().Text, ": ")
		return events.Attachment{}, p.service.Result(ctx, llm.Rejected("%s", why), false)
	}
	return llm.Image(d.image.MIMEType, d.image.Data), nil
}
