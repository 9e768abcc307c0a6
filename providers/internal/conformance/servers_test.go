package conformance_test

import (
	"bufio"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/openai"
)

// toolLoop asks about the weather, runs the model's call, and asks again.
func toolLoop(t *testing.T, v vendor, endpoint providers.Endpoint) {
	for _, stream := range []bool{true, false} {
		s := &service{vendor: v, t: t, provider: v.new(endpoint), stream: stream}
		req := providers.Request{
			System:   []string{"Be brief."},
			Messages: []events.Message{user("Hello"), {Role: events.RoleAssistant, Text: "Hello."}, user("Weather?")},
			Tools: []events.ToolSpec{{
				Name:       "get_weather",
				Parameters: json.RawMessage(`{"type":"object","properties":{"city":{"type":"string"}},"required":["city"]}`),
			}},
		}
		res, err := s.generate(req)
		require.NoError(t, err)
		require.Equal(t, []string{`get_weather({"city":"Paris"})`}, written(res.ToolCalls))
		assert.Equal(t, events.FinishToolCalls, res.Finish)

		req.Messages = append(req.Messages, answered(stored(t, res))[1:]...)
		res, err = s.generate(req)
		require.NoError(t, err)
		assert.Equal(t, "It is sunny in Paris.", res.Text)
		assert.Equal(t, events.FinishStop, res.Finish)

		req.Messages = append(req.Messages, answered(stored(t, res))[1:]...)
		_, err = s.generate(req)
		require.NoError(t, err, "the server takes its own answer back")
	}
}

func TestLlamaCpp(t *testing.T) {
	url := os.Getenv("KEEL_TEST_LLAMA")
	if url == "" {
		t.Skip("KEEL_TEST_LLAMA does not give the URL of a llama-server with the scripted model")
	}
	for _, c := range []struct {
		vendor
		base string
	}{{chat, url + "/v1"}, {responses, url + "/v1"}, {claude, url}} {
		t.Run(c.name, func(t *testing.T) {
			toolLoop(t, c.vendor, providers.Endpoint{BaseURL: c.base, APIKey: "test-key"})

			fault := func(key, prompt string, files ...events.Attachment) providers.Fault {
				s := &service{vendor: c.vendor, t: t, provider: c.new(providers.Endpoint{BaseURL: c.base, APIKey: key}), stream: true}
				_, err := s.generate(providers.Request{Messages: []events.Message{{Role: events.RoleUser, Text: prompt, Attachments: files}}})
				var failure *providers.Error
				require.ErrorAs(t, err, &failure)
				return failure.Fault
			}
			assert.Equal(t, providers.Unauthorized, fault("wrong-key", "Hi"))
			assert.Equal(t, providers.Overflow, fault("test-key", strings.Repeat("x", 5000)))
			assert.Equal(t, providers.Rejected, fault("test-key", "Look", picture), "the model takes no images")
		})
	}
}

func TestAimock(t *testing.T) {
	llmock := os.Getenv("KEEL_TEST_AIMOCK")
	if llmock == "" {
		t.Skip("KEEL_TEST_AIMOCK does not give the path of aimock's llmock")
	}
	fixtures := filepath.Join(t.TempDir(), "fixtures.json")
	require.NoError(t, os.WriteFile(fixtures, []byte(`{"fixtures":[
		{"match":{"hasToolResult":true},"response":{"content":"It is sunny in Paris."}},
		{"match":{"userMessage":"Weather"},"response":{"toolCalls":[{"name":"get_weather","arguments":{"city":"Paris"}}]}},
		{"match":{"userMessage":"A keel"},"response":{"image":{"b64Json":"`+encodedPicture+`"}}},
		{"match":{"userMessage":"Go on"},"response":{"content":"That is all."}}]}`), 0o600))
	server := exec.CommandContext(t.Context(), llmock, "-h", "127.0.0.1", "-p", "0", "-f", fixtures, "-c", "6")
	output, err := server.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, server.Start())
	t.Cleanup(func() { _ = server.Wait() })

	var url string
	address := regexp.MustCompile(`http://127\.0\.0\.1:\d+`)
	lines := bufio.NewScanner(output)
	for lines.Scan() {
		url = address.FindString(lines.Text())
		if url != "" {
			break
		}
	}
	require.NotEmpty(t, url, "llmock did not start")
	go func() { _, _ = io.Copy(io.Discard, output) }()

	toolLoop(t, google, providers.Endpoint{BaseURL: url, APIKey: "test-key"})

	image, err := openai.New(providers.Endpoint{BaseURL: url + "/v1", APIKey: "test-key"}).GenerateImage(t.Context(), "gpt-image-2", "A keel")
	require.NoError(t, err)
	assert.Equal(t, picture, image)
}
