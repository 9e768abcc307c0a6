package llm

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"io"
	"mime"
	"net/http"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

// PDF is the media type of a PDF document.
const PDF = "application/pdf"

// DataURL returns an attachment as a data: URL.
func DataURL(a events.Attachment) string {
	return "data:" + a.MediaType + ";base64," + base64.StdEncoding.EncodeToString(a.Data)
}

// Image returns an image that a service made. Its label may be empty.
func Image(label string, data []byte) events.Attachment {
	return events.Attachment{MediaType: mediaType(events.Attachment{MediaType: label, Data: data}), Data: data}
}

func mediaType(a events.Attachment) string {
	declared, _, _ := mime.ParseMediaType(a.MediaType)
	sniffed, _, _ := strings.Cut(http.DetectContentType(a.Data), ";")
	// Services refuse an image whose bytes do not match its media type.
	if declared == "" || declared == "application/octet-stream" || isPicture(sniffed) && strings.HasPrefix(declared, "image/") {
		return sniffed
	}
	return declared
}

// GenerateImage makes one attempt at one image with OpenAI's Images API, which
// comes with both of its protocols.
func (s *Service) GenerateImage(ctx context.Context, model, prompt string) (events.Attachment, error) {
	if err := s.Check(providers.Request{Model: model}); err != nil {
		return events.Attachment{}, err
	}
	body := Object{"model": JSON(model), "prompt": JSON(prompt)}
	// OpenAI's models always give base64 and refuse this field. Others default to a URL.
	if !s.AtOpenAI() && !strings.Contains(model, "gpt-image") {
		body["response_format"] = JSON("b64_json")
	}
	var d imageDecoder
	if err := s.Post(ctx, Request{Path: "images/generations", Body: JSON(body)}, &d, &Answer{}); err != nil {
		return events.Attachment{}, err
	}
	return Image("", d.image), nil
}

type imageDecoder struct{ image []byte }

func (d *imageDecoder) Complete() bool { return len(d.image) > 0 }

func (d *imageDecoder) Decode(event []byte) error {
	var answer struct {
		Data []struct {
			Base64 string `json:"b64_json"`
			URL    string
		}
	}
	if err := json.Unmarshal(event, &answer); err != nil {
		return err
	}
	if answer.Data == nil {
		return nil // a keep-alive
	}
	if len(answer.Data) == 0 {
		return Rejected("the model made no image")
	}
	first := answer.Data[0]
	encoded := cmp.Or(first.Base64, first.URL)
	if strings.HasPrefix(encoded, "data:") {
		_, encoded, _ = strings.Cut(encoded, ",")
	} else if first.Base64 == "" && first.URL != "" {
		// Fetching it would let the service aim a request at any host.
		return Rejected("the service gave a link to the image, which Keel does not follow: use a model that answers with b64_json")
	}
	image, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil {
		return err
	}
	d.image = image
	return io.EOF
}
