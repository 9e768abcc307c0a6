package files

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"image"
	"image/gif"
	"image/jpeg"
	"image/png"
	"io"
	"net/http"
	"path"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/protect"
)

// An image stays in its session, where one that a vendor refuses would fail every
// later step. So the limits are those of the strictest.
const (
	maxImageBytes = 5 << 20 * 3 / 4 // 5 MiB as base64.
	maxImageSide  = 8000
)

type viewArgs struct {
	Path string `json:"path,omitempty" jsonschema:"the file, relative to the workspace"`
	URL  string `json:"url,omitempty" jsonschema:"an http or https URL, in place of path; it needs the permission to use download_file"`
}

func (w *workspace) viewImage(ctx context.Context, args viewArgs) (tools.Result, error) {
	load := w.readImage
	switch {
	case (args.Path == "") == (args.URL == ""):
		return tools.Result{}, errors.New("give either path or url")
	case args.URL != "" && slices.ContainsFunc(w.agent.Tools, predatesURLs):
		return tools.Result{}, errors.New("a worker of an older version began this run, and cannot apply the rules for downloads to url; use download_file")
	case args.URL != "":
		load = w.downloadImage
	case strings.HasPrefix(args.Path, "http://"), strings.HasPrefix(args.Path, "https://"):
		return tools.Result{}, errors.New("path is for a file of the workspace; give a URL as url")
	}
	source := cmp.Or(args.Path, args.URL)
	picture, err := load(ctx, source)
	if err != nil {
		return tools.Result{}, err
	}
	picture.MediaType, err = checkImage(picture.Data)
	if err != nil {
		return tools.Result{}, pathError(source, err)
	}
	return tools.Result{
		Output:      fmt.Sprintf("%s is attached (%s, %d bytes).", source, picture.MediaType, len(picture.Data)),
		Attachments: []events.Attachment{picture},
	}, nil
}

// predatesURLs reports whether a pinned spec is view_image's, without its tie to download_file. During an
// upgrade, an older worker offers a newer one's parameters and drops the fields that it does not know.
func predatesURLs(tool events.ToolSpec) bool { return tool.Name == "view_image" && tool.ActsAs == nil }

func (w *workspace) readImage(ctx context.Context, path string) (events.Attachment, error) {
	e, err := w.find(path)
	if err != nil {
		return events.Attachment{}, err
	}
	data, err := e.readAll(ctx, maxImageBytes)
	return events.Attachment{Name: e.info.Name(), Data: data}, err
}

func (w *workspace) downloadImage(ctx context.Context, url string) (events.Attachment, error) {
	response, err := w.get(ctx, url, min(w.maxDownload(), maxImageBytes))
	if err != nil {
		return events.Attachment{}, err
	}
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	_, name := path.Split(response.Request.URL.Path)
	return events.Attachment{Name: text.Line(name, maxNameShown), Data: data}, err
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
