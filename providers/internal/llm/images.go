package llm

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/picture"
)

// Media is the attachments that a service takes.
type Media struct {
	// Image is the limits on each image.
	Image picture.Limits
	// MaxImages and MaxImageBytes bound a request's images together.
	MaxImages, MaxImageBytes int
	// With more than ManyImages, unless that is 0, no side may be longer than ManySide.
	ManyImages, ManySide int
	// PDF is true if it takes PDFs, and Others has the beginnings of other media types that go as they are.
	PDF    bool
	Others []string
}

// The vendors' limits, which package providers lists. Bytes are counted before base64 adds a
// third, and a request's leave room for its text.
var (
	ClaudeMedia = Media{
		Image:     picture.Limits{Side: 8000, Bytes: 3_750_000, GIF: true, WebP: true},
		MaxImages: 100, MaxImageBytes: 20_000_000, ManyImages: 20, ManySide: 2000, PDF: true,
	}
	OpenAIMedia = Media{
		// The limit on pixels is within 30,000 patches of 32 by 32.
		Image:     picture.Limits{Pixels: 28_000_000, Bytes: 15_000_000, WebP: true},
		MaxImages: 500, MaxImageBytes: 35_000_000, PDF: true,
	}
	GeminiMedia = Media{
		Image:     picture.Limits{Bytes: 5_250_000, WebP: true},
		MaxImages: 900, MaxImageBytes: 13_000_000, PDF: true, Others: []string{"image/heic", "image/heif", "audio/", "video/"},
	}
	// CommonMedia is for a server that could have any model behind it. Many decode only PNG and JPEG.
	CommonMedia = Media{
		Image:     picture.Limits{Side: 8000, Pixels: 28_000_000, Bytes: 3_750_000},
		MaxImages: 100, MaxImageBytes: 13_000_000, ManyImages: 20, ManySide: 2000,
	}
)

// For returns the media with what a request says of its model.
func (m Media) For(req providers.Request) Media {
	if req.PDF != nil {
		m.PDF = *req.PDF
	}
	return m
}

// takes reports whether an attachment of a media type can be sent, if only after conversion.
func (m Media) takes(mediaType string) bool {
	return isPicture(mediaType) || mediaType == PDF && m.PDF ||
		slices.ContainsFunc(m.Others, func(prefix string) bool { return strings.HasPrefix(mediaType, prefix) })
}

// isPicture reports whether a media type is one that [picture.Fit] reads.
func isPicture(mediaType string) bool {
	return slices.Contains([]string{"image/png", "image/jpeg", "image/gif", "image/webp", "image/bmp", "image/tiff"}, mediaType)
}

func countImages(messages []events.Message) (n int) {
	for _, m := range messages {
		for _, a := range m.Attachments {
			if isPicture(mediaType(a)) {
				n++
			}
		}
	}
	return n
}

// dropTogether is how many more of the oldest images go once a request has too many. Dropping
// one at each step would change the start of every request, and so miss the prompt cache.
const dropTogether = 8

// fitImages brings a history's images within the limits, in place. It scales or converts
// those that need it, and puts a note in place of the unreadable and of the oldest.
func (m Media) fitImages(history []events.Message) {
	limits, total := m.Image, countImages(history)
	if m.ManyImages > 0 && total > m.ManyImages {
		limits.Side = m.ManySide
	}
	drop := m.excess(history, limits, total)
	for i, message := range history {
		history[i].Attachments = nil
		for _, a := range message.Attachments {
			var note string
			switch {
			case !isPicture(a.MediaType):
			case drop > 0:
				drop--
				note = imageNote(a, "the conversation has more images than the service takes")
			default:
				a, note = fitImage(a, limits)
			}
			if note == "" {
				history[i].Attachments = append(history[i].Attachments, a)
			} else {
				history[i].Text = paragraphs(history[i].Text, note)
			}
		}
	}
}

// excess returns how many of the oldest images to leave out.
func (m Media) excess(history []events.Message, limits picture.Limits, total int) int {
	kept, size := 0, 0
	for _, message := range slices.Backward(history) {
		for _, a := range slices.Backward(message.Attachments) {
			if !isPicture(a.MediaType) {
				continue
			}
			fitted, _ := fitImage(a, limits)
			size += len(fitted.Data)
			if kept == m.MaxImages || size > m.MaxImageBytes {
				step := min(dropTogether, kept/4+1)
				return (total - kept + step - 1) / step * step
			}
			kept++
		}
	}
	return 0
}

// fitImage returns an image within the limits, or else a note.
func fitImage(a events.Attachment, limits picture.Limits) (fitted events.Attachment, note string) {
	data, err := picture.Fit(a.Data, limits)
	if err != nil {
		return events.Attachment{}, imageNote(a, err.Error())
	}
	a.Data = data
	a.MediaType = mediaType(a)
	return a, ""
}

func imageNote(a events.Attachment, why string) string {
	return fmt.Sprintf("[The image %q is left out, and you cannot see it: %s.]", cmp.Or(a.Name, "attachment"), why)
}
