package gemini

import (
	"context"
	"encoding/json"
	"io"
	"slices"
	"strings"

	"google.golang.org/genai"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/wire"
)

// GenerateImage implements [providers.ImageGenerator], with a Gemini model that
// makes images. Imagen has another API.
func (p *Provider) GenerateImage(ctx context.Context, model, prompt string) (events.Attachment, error) {
	if err := p.service.Check(providers.Request{Model: model}); err != nil {
		return events.Attachment{}, err
	}
	// With text allowed, a model that declines can say why.
	config := &genai.GenerateContentConfig{ResponseModalities: []string{string(genai.ModalityText), string(genai.ModalityImage)}}
	send := func(ctx context.Context) error {
		client, err := p.client()
		if err == nil {
			_, err = client.Models.GenerateContent(ctx, model, genai.Text(prompt), config)
		}
		return err
	}
	var d imageDecoder
	if err := p.service.Do(ctx, wire.Call{Send: send, Decoder: &d, Answer: &d.answer}); err != nil {
		return events.Attachment{}, err
	}
	return d.image, nil
}

type imageDecoder struct {
	decoder
	image events.Attachment
}

func (d *imageDecoder) Decode(frame []byte) error {
	if err := d.decoder.Decode(frame); err != nil || !d.Complete() {
		return err
	}
	for _, part := range slices.Backward(d.parts) {
		// An image among the thoughts is a draft.
		if part["inlineData"] == nil || isThought(part) || d.finish == events.FinishFiltered {
			continue
		}
		var blob genai.Blob
		if err := json.Unmarshal(part["inlineData"], &blob); err != nil {
			return err
		}
		if len(blob.Data) > 0 {
			d.image = wire.Image(blob.MIMEType, blob.Data)
			return io.EOF
		}
	}
	return wire.Rejected("%s", strings.TrimSuffix("the model made no image ("+d.why+"): "+d.answer.Partial().Text, ": "))
}
