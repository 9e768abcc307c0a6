package conformance_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

type expectation struct {
	Status          int
	Stream          bool
	Text, Reasoning string
	ToolCalls       []events.ToolCall `json:"tool_calls"`
	Finish          events.Finish
	Usage           events.Usage
	Echo            []string
	Error           string
}

func TestRecordings(t *testing.T) {
	corpus := os.Getenv("KEEL_CORPUS")
	if corpus == "" {
		t.Skip("KEEL_CORPUS does not name the folder that holds the recordings in providers/")
	}
	byAPI := map[string]vendor{
		"openai-chat": chat, "compatible": chat, "deepseek": deepSeek, "qwen": qwen,
		"openai-responses": responses, "anthropic": claude, "gemini": google,
	}
	paths, err := filepath.Glob(filepath.Join(corpus, "providers", "*", "*", "expect.json"))
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	for _, path := range paths {
		dir := filepath.Dir(path)
		api := filepath.Base(filepath.Dir(dir))
		t.Run(api+"/"+filepath.Base(dir), func(t *testing.T) {
			require.Contains(t, byAPI, api)
			replay(t, serve(t, byAPI[api], true), dir)
			replay(t, serve(t, byAPI[api], false), dir)
		})
	}
}

func replay(t *testing.T, s *service, dir string) {
	read := func(name string) []byte {
		data, err := os.ReadFile(filepath.Join(dir, name))
		require.NoError(t, err)
		return data
	}
	var want expectation
	require.NoError(t, json.Unmarshal(read("expect.json"), &want))
	if want.Stream {
		s.reply(sends(want.Status, string(read("response.sse")), "Content-Type", "text/event-stream"))
	} else {
		s.reply(sends(want.Status, string(read("response.json"))))
	}

	res, err := s.generate(providers.Request{})
	assert.Equal(t, want.Text, res.Text)
	assert.Equal(t, want.Reasoning, res.Reasoning)
	assert.Equal(t, []int{want.Usage.Input, want.Usage.Output}, []int{res.Usage.Input, res.Usage.Output})
	if text, reasoning := s.streamed(); s.stream {
		assert.Equal(t, []string{want.Text, want.Reasoning}, []string{text, reasoning})
	}
	if want.Finish == "error" {
		var failure *providers.Error
		require.ErrorAs(t, err, &failure)
		assert.Contains(t, failure.Message, want.Error)
		assert.Equal(t, strings.Contains(filepath.Base(dir), "overflow"), failure.Fault == providers.Overflow)
		assert.Equal(t, strings.Contains(filepath.Base(dir), "quota"), failure.Fault == providers.QuotaExhausted)
		return
	}
	require.NoError(t, err)
	assert.Equal(t, want.Finish, res.Finish)
	require.Len(t, res.ToolCalls, len(want.ToolCalls))
	for i, call := range want.ToolCalls {
		assert.Equal(t, call.Name, res.ToolCalls[i].Name)
		assert.JSONEq(t, string(call.Arguments), string(res.ToolCalls[i].Arguments))
	}

	next := providers.Request{Messages: answered(stored(t, res))}
	own := s.sent(next)
	assertValid(t, s, own)
	assert.Subset(t, stringsIn(own), want.Echo)
	for _, v := range vendors {
		other := serve(t, v, true)
		body := other.sent(next)
		assertValid(t, other, body)
		for _, echo := range want.Echo {
			assert.NotContains(t, stringsIn(body), echo, v.name)
		}
	}
}
