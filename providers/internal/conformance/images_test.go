package conformance_test

import (
	"encoding/base64"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

var (
	picture        = events.Attachment{MediaType: "image/png", Data: onePixel}
	onePixel, _    = base64.StdEncoding.DecodeString(encodedPicture)
	encodedPicture = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
	imagesAnswer   = `{"created":1,"data":[{"b64_json":"` + encodedPicture + `"}]}`
	picturePart    = `{"inlineData":{"mimeType":"image/png","data":"` + encodedPicture + `"},"thoughtSignature":"c2ln"}`
	draftPart      = `{"inlineData":{"mimeType":"image/png","data":"ZHJhZnQ="},"thought":true,"thoughtSignature":"c2ln"}`
)

// draw makes one request for an image, given the server's reply.
func (s *service) draw(reply http.HandlerFunc) (events.Attachment, error) {
	s.t.Helper()
	generator, ok := s.provider.(providers.ImageGenerator)
	require.True(s.t, ok)
	s.reply(reply)
	image, err := generator.GenerateImage(s.t.Context(), s.model, "A keel")
	require.Len(s.t, s.requests(), 1)
	return image, err
}

func (s *service) drawFailure(reply http.HandlerFunc) *providers.Error {
	s.t.Helper()
	image, err := s.draw(reply)
	var failure *providers.Error
	require.ErrorAs(s.t, err, &failure)
	require.Zero(s.t, image)
	return failure
}

func TestGenerateImage(t *testing.T) {
	const gpt, unasked = "gpt-image-2", `{"model":"gpt-image-2","prompt":"A keel"}`
	for _, c := range []struct {
		vendor
		answer, path, body string
	}{
		{responses.with(gpt), imagesAnswer, "/images/generations", unasked},
		{chat.with(gpt), imagesAnswer, "/images/generations", unasked},
		{
			chat.with("flux"), `{"data":[{"url":"data:image/png;base64,` + encodedPicture + `"}]}`,
			"/images/generations", `{"model":"flux","prompt":"A keel","response_format":"b64_json"}`,
		},
		{
			google.with("painter"), geminiEnd(turn{}, []string{draftPart, `{"text":"Here."}`, picturePart, draftPart}),
			"/v1beta/models/painter:generateContent",
			`{"contents":[{"role":"user","parts":[{"text":"A keel"}]}],"generationConfig":{"responseModalities":["TEXT","IMAGE"]}}`,
		},
	} {
		t.Run(c.name+"/"+c.model, func(t *testing.T) {
			t.Setenv("OPENAI_ORG_ID", "ambient")
			s := serve(t, c.vendor, false)
			image, err := s.draw(sends(http.StatusOK, c.answer))
			require.NoError(t, err)
			assert.Equal(t, picture, image)

			req := s.last()
			assert.Equal(t, c.path, req.URL.String())
			assert.JSONEq(t, c.body, req.body.Raw)
			assert.Contains(t, req.Header.Get("Authorization")+req.Header.Get("X-Goog-Api-Key"), key)
			assert.Empty(t, req.Header.Get("Openai-Organization"))
		})
	}
}

func TestImageFaults(t *testing.T) {
	elsewhere := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		t.Error("a request went to a server that the answer named")
	}))
	defer elsewhere.Close()
	for _, v := range []vendor{responses, chat, google} {
		t.Run(v.name, func(t *testing.T) {
			s := serve(t, v, false)
			failure := s.drawFailure(sends(http.StatusUnauthorized, `{"error":{"message":"Bad key `+key+`"}}`))
			assert.Equal(t, providers.Unauthorized, failure.Fault)
			assert.NotContains(t, failure.Message, key)
			assert.Equal(t, providers.Unavailable, s.drawFailure(sends(http.StatusServiceUnavailable, "")).Fault)
			assert.Equal(t, providers.Unavailable, s.drawFailure(sends(http.StatusOK, s.overloaded)).Fault)
			assert.Equal(t, providers.Unavailable, s.drawFailure(sends(http.StatusOK, imagesAnswer[:30])).Fault)
			assert.Equal(t, providers.Unavailable, s.drawFailure(sends(http.StatusOK, "{}")).Fault)
			assert.Equal(t, providers.Rejected, s.drawFailure(sends(http.StatusTemporaryRedirect, "", "Location", elsewhere.URL)).Fault)
		})
	}
	for _, c := range []struct {
		vendor
		answer, says string
	}{
		{chat, `{"data":[{"url":"` + elsewhere.URL + `"}]}`, "does not follow"},
		{chat, `{"data":[]}`, "made no image"},
		{chat, `{"data":[{"b64_json":"%%"}]}`, "malformed"},
		{google, geminiEnd(turn{}, []string{`{"fileData":{"fileUri":"` + elsewhere.URL + `"}}`}), "made no image"},
		{google, geminiEnd(turn{}, []string{draftPart, `{"text":"Not with ` + key + `."}`}), "made no image (STOP): Not with [redacted]."},
		{google, geminiEnd(turn{finish: events.FinishFiltered}, []string{picturePart}), "made no image (SAFETY)"},
		{google, `{"promptFeedback":{"blockReason":"PROHIBITED_CONTENT"}}`, "made no image (PROHIBITED_CONTENT)"},
	} {
		assert.Contains(t, serve(t, c.vendor, false).drawFailure(sends(http.StatusOK, c.answer)).Message, c.says)
	}
}

func TestServicesWithoutImagesAreRefusedAtStartUp(t *testing.T) {
	for _, v := range []vendor{deepSeek, qwen, claude} {
		registry := providers.NewRegistry()
		require.NoError(t, registry.AddService(providers.Service{Name: v.name, Provider: serve(t, v, false).provider}))
		assert.ErrorContains(t, registry.CheckImages(events.ModelSpec{Provider: v.name, ID: v.model}), v.name+" makes no images")
	}
}
