// Package conformance_test holds every provider to the same behaviour, over HTTP.
package conformance_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/anthropic"
	"github.com/keel-agents/keel/providers/gemini"
	"github.com/keel-agents/keel/providers/openai"
	"github.com/keel-agents/keel/providers/openaichat"
)

const key = "sk-the-configured-key"

type checked interface {
	providers.Provider
	providers.Checker
}

type vendor struct {
	name, model string
	new         func(providers.Endpoint) checked
	protocol
}

func constructor[P checked](f func(providers.Endpoint) P) func(providers.Endpoint) checked {
	return func(e providers.Endpoint) checked { return f(e) }
}

var (
	chat      = vendor{"openai-chat", "local-model", constructor(openaichat.New), chatProtocol}
	deepSeek  = vendor{"deepseek", openaichat.DeepSeekModel, constructor(openaichat.DeepSeek), chatProtocol}
	qwen      = vendor{"qwen", openaichat.QwenModel, constructor(openaichat.Qwen), chatProtocol}
	responses = vendor{"openai", openai.DefaultModel, constructor(openai.New), responsesProtocol}
	claude    = vendor{"anthropic", anthropic.DefaultModel, constructor(anthropic.New), anthropicProtocol}
	google    = vendor{"gemini", gemini.DefaultModel, constructor(gemini.New), geminiProtocol}
	vendors   = []vendor{chat, deepSeek, qwen, responses, claude, google}
)

func (v vendor) with(model string) vendor {
	v.model = model
	return v
}

// each runs a test on every vendor.
func each(t *testing.T, test func(*testing.T, *service)) {
	for _, v := range vendors {
		t.Run(v.name, func(t *testing.T) { test(t, serve(t, v, true)) })
	}
}

// eachMode runs a test on every vendor, streamed and not.
func eachMode(t *testing.T, test func(*testing.T, *service)) {
	for _, v := range vendors {
		t.Run(v.name+"/streamed", func(t *testing.T) { test(t, serve(t, v, true)) })
		t.Run(v.name+"/whole", func(t *testing.T) { test(t, serve(t, v, false)) })
	}
}

// service is a provider, and the fake server that it calls.
type service struct {
	vendor
	t        *testing.T
	url      string
	provider providers.Provider
	stream   bool
	deltas   []providers.Delta

	mu       sync.Mutex
	replies  []http.HandlerFunc
	received []received
}

type received struct {
	*http.Request
	body gjson.Result
}

func serve(t *testing.T, v vendor, stream bool) *service {
	s := &service{vendor: v, t: t, stream: stream}
	server := httptest.NewServer(s)
	t.Cleanup(server.Close)
	s.url = server.URL
	s.provider = v.new(providers.Endpoint{BaseURL: s.url, APIKey: key})
	s.reply(s.says(turn{text: "Hello."}))
	return s
}

func (s *service) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	s.mu.Lock()
	s.received = append(s.received, received{r, gjson.ParseBytes(body)})
	reply := s.replies[0]
	if len(s.replies) > 1 {
		s.replies = s.replies[1:]
	}
	s.mu.Unlock()
	reply(w, r)
}

// reply sets the next replies, of which the last repeats, and forgets past requests.
func (s *service) reply(replies ...http.HandlerFunc) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.replies, s.received = replies, nil
}

func (s *service) requests() []received {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.received
}

func (s *service) last() received {
	requests := s.requests()
	require.NotEmpty(s.t, requests)
	return requests[len(requests)-1]
}

// says replies with a turn, in the form that the test asks for.
func (s *service) says(t turn) http.HandlerFunc {
	if s.stream {
		return streams(s.events(t)...)
	}
	return sends(http.StatusOK, s.whole(t))
}

func (s *service) generate(req providers.Request) (events.LLMResponse, error) {
	req.Model, s.deltas = s.model, nil
	if req.Messages == nil {
		req.Messages = []events.Message{user("Hi")}
	}
	if s.stream {
		req.OnDelta = func(d providers.Delta) { s.deltas = append(s.deltas, d) }
	}
	return s.provider.Generate(s.t.Context(), req)
}

// answer returns the response to a plain prompt, given the server's replies.
func (s *service) answer(replies ...http.HandlerFunc) events.LLMResponse {
	s.t.Helper()
	s.reply(replies...)
	res, err := s.generate(providers.Request{})
	require.NoError(s.t, err)
	return res
}

// failure returns the error of a plain prompt, given the server's reply.
func (s *service) failure(reply http.HandlerFunc) *providers.Error {
	s.t.Helper()
	s.reply(reply)
	res, err := s.generate(providers.Request{})
	var failure *providers.Error
	require.ErrorAs(s.t, err, &failure)
	require.Empty(s.t, res.ToolCalls)
	require.Len(s.t, s.requests(), 1, "a provider makes one attempt")
	return failure
}

// sent returns the body that a request is sent as.
func (s *service) sent(req providers.Request) gjson.Result {
	s.t.Helper()
	s.reply(s.says(turn{text: "Hello."}))
	_, err := s.generate(req)
	require.NoError(s.t, err)
	return s.last().body
}

func (s *service) streamed() (text, reasoning string) {
	for _, d := range s.deltas {
		text, reasoning = text+d.Text, reasoning+d.Reasoning
	}
	return text, reasoning
}

// streamedCalls returns the calls that the deltas add up to, as name(arguments).
func (s *service) streamedCalls() []string {
	var calls []events.ToolCall
	for _, d := range s.deltas {
		if d.ToolCall == nil {
			continue
		}
		if d.ToolCall.Index == len(calls) {
			calls = append(calls, events.ToolCall{})
		}
		call := &calls[d.ToolCall.Index]
		call.Name, call.Arguments = d.ToolCall.Name, append(call.Arguments, d.ToolCall.Arguments...)
	}
	return written(calls)
}

func sends(status int, body string, header ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		for i := 0; i < len(header); i += 2 {
			w.Header().Set(header[i], header[i+1])
		}
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

func sse(frames ...string) string {
	var body strings.Builder
	for _, frame := range frames {
		fmt.Fprintf(&body, "data: %s\n\n", frame)
	}
	return body.String()
}

func streams(frames ...string) http.HandlerFunc {
	return sends(http.StatusOK, sse(frames...), "Content-Type", "text/event-stream")
}

func quote(s string) string {
	quoted, _ := json.Marshal(s)
	return string(quoted)
}

func user(text string) events.Message { return events.Message{Role: events.RoleUser, Text: text} }

// answered returns a prompt, the response to it, and what follows that.
func answered(res events.LLMResponse) []events.Message {
	messages := []events.Message{user("Hi"), res.Message()}
	for _, call := range res.ToolCalls {
		messages = append(messages, events.ToolResult{CallID: call.CallID, Name: call.Name, Status: events.ToolOK, Output: "sunny"}.Message())
	}
	if len(res.ToolCalls) == 0 {
		messages = append(messages, user("Go on"))
	}
	return messages
}

// written returns each call as name(arguments).
func written(calls []events.ToolCall) []string {
	var list []string
	for _, call := range calls {
		list = append(list, fmt.Sprintf("%s(%s)", call.Name, call.Arguments))
	}
	return list
}

// stringsIn returns every string value in a document.
func stringsIn(value gjson.Result) []string {
	if value.Type == gjson.String {
		return []string{value.Str}
	}
	var all []string
	if value.IsObject() || value.IsArray() {
		for _, inner := range value.ForEach {
			all = append(all, stringsIn(inner)...)
		}
	}
	return all
}
