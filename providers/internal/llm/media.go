package llm

import (
	"encoding/base64"
	"mime"
	"net/http"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
)

// PDF is the media type of a PDF document.
const PDF = "application/pdf"

// IsImage reports whether a media type is an image that every vendor takes.
func IsImage(mediaType string) bool {
	return slices.Contains([]string{"image/png", "image/jpeg", "image/gif", "image/webp"}, mediaType)
}

// IsImageOrPDF reports whether a media type is such an image, or a PDF.
func IsImageOrPDF(mediaType string) bool { return IsImage(mediaType) || mediaType == PDF }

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
	if declared == "" || declared == "application/octet-stream" || IsImage(sniffed) && strings.HasPrefix(declared, "image/") {
		return sniffed
	}
	return declared
}
