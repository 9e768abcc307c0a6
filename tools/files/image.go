package files

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"image"
	"image/gif"
	"image/jpeg"
	"image/png"
	"net/http"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/protect"
	"github.com/keel-agents/keel/tools"
)

// An image stays in its session, where one that a vendor refuses would fail every
// later step. So the limits are those of the strictest.
const (
	maxImageBytes = 5 << 20 * 3 / 4 // 5 MiB as base64.
	maxImageSide  = 8000
)

func (w *workspace) viewImage(ctx context.Context, args pathArgs) (tools.Result, error) {
	e, err := w.find(args.Path)
	if err != nil {
		return tools.Result{}, err
	}
	data, err := e.readAll(ctx, maxImageBytes)
	if err != nil {
		return tools.Result{}, err
	}
	mediaType, err := checkImage(data)
	if err != nil {
		return tools.Result{}, pathError(args.Path, err)
	}
	return tools.Result{
		Output:      fmt.Sprintf("%s is attached (%s, %d bytes).", args.Path, mediaType, len(data)),
		Attachments: []events.Attachment{{Name: e.info.Name(), MediaType: mediaType, Data: data}},
	}, nil
}

func checkImage(data []byte) (mediaType string, err error) {
	var header image.Config
	mediaType = http.DetectContentType(data)
	switch mediaType {
	case "image/png":
		header, err = png.DecodeConfig(bytes.NewReader(data))
	case "image/jpeg":
		header, err = jpeg.DecodeConfig(bytes.NewReader(data))
	case "image/gif":
		header, err = gif.DecodeConfig(bytes.NewReader(data))
	case "image/webp": // The standard library cannot read it.
	default:
		return "", errors.New("it is not a PNG, JPEG, GIF or WebP image")
	}
	if err != nil {
		return "", fmt.Errorf("the image is damaged: %w", err)
	}
	if max(header.Width, header.Height) > maxImageSide {
		return "", fmt.Errorf("it is %d by %d pixels, and a side may have at most %d", header.Width, header.Height, maxImageSide)
	}
	return mediaType, nil
}

type generateArgs struct {
	Prompt string `json:"prompt" jsonschema:"what the image should show"`
	Path   string `json:"path" jsonschema:"the file to save it in, relative to the workspace"`
}

// GenerateImage returns the generate_image tool, which calls generate with the agent's image model and saves
// the result in the workspace. policy is as for [Tools].
func GenerateImage(
	generate func(ctx context.Context, model events.ModelSpec, prompt string) (events.Attachment, error),
	policy func() protect.Policy,
) tools.Tool {
	run := func(w *workspace, ctx context.Context, args generateArgs) (string, error) {
		if w.agent.ImageModel == nil {
			return "", errors.New("this agent has no image model; set the agent's `image_model`")
		}
		if _, err := w.writable(args.Path); err != nil { // Before the image is paid for.
			return "", err
		}
		made, err := generate(ctx, *w.agent.ImageModel, args.Prompt)
		if err != nil {
			return "", err
		}
		if len(made.Data) == 0 {
			return "", errors.New("the model gave no image")
		}
		size, err := w.save(ctx, args.Path, bytes.NewReader(made.Data))
		if err != nil {
			return "", err
		}
		return fmt.Sprintf("Saved %s (%s, %d bytes).", args.Path, http.DetectContentType(made.Data), size), nil
	}
	return guard(policy, (*workspace).skillsGenerated, define(policy, "generate_image", "Makes an image from a prompt, and saves it in the workspace.",
		run, tools.Sensitive(), needs(events.NeedsImageModel)))
}
