package gemini

import (
	"context"
	"strings"

	"google.golang.org/genai"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/llm"
)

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
