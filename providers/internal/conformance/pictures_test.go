package conformance_test

import (
	"bytes"
	"encoding/base64"
	"image"
	"image/gif"
	"image/png"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

func screenshot(t *testing.T, width, height int) events.Attachment {
	var data bytes.Buffer
	require.NoError(t, png.Encode(&data, image.NewGray(image.Rect(0, 0, width, height))))
	return events.Attachment{Name: "shot", MediaType: "image/png", Data: data.Bytes()}
}

// fromTool returns a request that ends in a tool's images.
func fromTool(images ...events.Attachment) providers.Request {
	return providers.Request{Messages: []events.Message{
		user("Look"), calling("a"), resultOf("a"), {Role: events.RoleUser, Internal: true, Text: "The images:", Attachments: images},
	}}
}

// pngsIn returns the size of each PNG in a request.
func pngsIn(body gjson.Result) (sizes []image.Point) {
	for _, s := range stringsIn(body) {
		data, _ := base64.StdEncoding.DecodeString(strings.TrimPrefix(s, "data:image/png;base64,"))
		if config, err := png.DecodeConfig(bytes.NewReader(data)); err == nil {
			sizes = append(sizes, image.Pt(config.Width, config.Height))
		}
	}
	return sizes
}

func TestImagesFitClaude(t *testing.T) {
	s := serve(t, claude, true)
	assert.Equal(t, []image.Point{{80, 8000}}, pngsIn(s.sent(fromTool(screenshot(t, 90, 9000)))))

	wide := screenshot(t, 2500, 100)
	many := append([]events.Attachment{wide}, slices.Repeat([]events.Attachment{picture}, 102)...)
	assert.Equal(t, image.Pt(2500, 100), pngsIn(s.sent(fromTool(many[:20]...)))[0])
	assert.Equal(t, image.Pt(2000, 80), pngsIn(s.sent(fromTool(many[:21]...)))[0])
	for _, n := range []int{101, 102} {
		body := s.sent(fromTool(many[:n]...))
		assert.Len(t, pngsIn(body), n-8, "the same old ones go at each step")
		assert.Contains(t, body.Raw, "more images than the service takes")
	}
}

func TestABlindModelGetsANoteWhateverTheStatusOfItsRefusal(t *testing.T) {
	s := serve(t, chat, true)
	for message, status := range map[string]int{
		"No endpoints found that support image input":         http.StatusNotFound,
		"This model does not support images.":                 http.StatusNotFound,
		"this model is missing data required for image input": http.StatusInternalServerError,
		"m is not a multimodal model":                         http.StatusInternalServerError,
		"Image input is not supported":                        http.StatusNotImplemented,
	} {
		s.reply(sends(status, refusal(message)), s.says(turn{text: "I cannot see it."}))
		_, err := s.generate(fromTool(picture))
		require.NoError(t, err, message)
		assert.Empty(t, pngsIn(s.last().body), message)
	}
}

func TestAToolsImageNeverFailsARequest(t *testing.T) {
	var animation bytes.Buffer
	require.NoError(t, gif.Encode(&animation, image.NewGray(image.Rect(0, 0, 3, 2)), nil))
	cut := screenshot(t, 50, 50)
	cut.Data = cut.Data[:len(cut.Data)-20]
	each(t, func(t *testing.T, s *service) {
		body := s.sent(fromTool(cut, events.Attachment{MediaType: "image/avif", Data: []byte{0, 1}}, events.Attachment{Data: animation.Bytes()}))
		assertValid(t, s, body)
		assert.Contains(t, body.Raw, "is damaged")
		assert.Contains(t, body.Raw, "image/avif, which you cannot read")
		if s.name != claude.name {
			assert.Equal(t, []image.Point{{3, 2}}, pngsIn(body))
			assert.NotContains(t, body.Raw, "image/gif")
		}

		refuses := sends(http.StatusBadRequest, refusal("This model takes no image input."))
		s.reply(refuses, refuses, s.says(turn{text: "I cannot see them."}))
		_, err := s.generate(fromTool(slices.Repeat([]events.Attachment{picture}, 6)...))
		require.NoError(t, err)
		var counts []int
		for _, req := range s.requests() {
			counts = append(counts, len(pngsIn(req.body)))
		}
		assert.Equal(t, []int{6, 4, 0}, counts)
		assert.Contains(t, s.last().body.Raw, "the service refused it")

		s.reply(refuses)
		_, err = s.generate(providers.Request{Messages: []events.Message{{Role: events.RoleUser, Attachments: []events.Attachment{picture}}}})
		require.ErrorContains(t, err, "no image input", "a new prompt's sender is told")
		assert.Len(t, s.requests(), 1)
	})
}
