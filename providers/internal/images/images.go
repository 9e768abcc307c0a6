// Package images calls OpenAI's Images API, which both of its protocols come with.
package images

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"io"
	"strings"

	sdk "github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/wire"
)

// Generate makes one attempt at one image. The options are those that lead the
// SDK to the service.
func Generate(ctx context.Context, service *wire.Service, opts []option.RequestOption, model, prompt string) (events.Attachment, error) {
	if err := service.Check(providers.Request{Model: model}); err != nil {
		return events.Attachment{}, err
	}
	params := sdk.ImageGenerateParams{Model: model, Prompt: prompt}
	// OpenAI's models always give base64 and refuse this field. Others default to a URL.
	if !service.AtOpenAI() && !strings.Contains(model, "gpt-image") {
		params.ResponseFormat = sdk.ImageGenerateParamsResponseFormatB64JSON
	}
	send := func(ctx context.Context) error {
		images := sdk.NewImageService(opts...)
		_, err := images.Generate(ctx, params)
		return err
	}
	var d decoder
	if err := service.Do(ctx, wire.Call{Send: send, Decoder: &d, Answer: &wire.Answer{}}); err != nil {
		return events.Attachment{}, err
	}
	return wire.Image("", d.image), nil
}

type decoder struct{ image []byte }

func (d *decoder) Complete() bool { return len(d.image) > 0 }

func (d *decoder) Decode(frame []byte) error {
	var answer struct {
		Data []struct {
			Base64 string `json:"b64_json"`
			URL    string
		}
	}
	if err := json.Unmarshal(frame, &answer); err != nil || answer.Data == nil {
		return err
	}
	if len(answer.Data) == 0 {
		return wire.Rejected("the model made no image")
	}
	first := answer.Data[0]
	encoded := cmp.Or(first.Base64, first.URL)
	if strings.HasPrefix(encoded, "data:") {
		_, encoded, _ = strings.Cut(encoded, ",")
	} else if first.Base64 == "" && first.URL != "" {
		// Fetching it would let the service aim a request at any host.
		return wire.Rejected("the service gave a link to the image, which Keel does not follow: use a model that answers with b64_json")
	}
	image, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil {
		return err
	}
	d.image = image
	return io.EOF
}
