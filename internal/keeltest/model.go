package keeltest

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/keel-agents/keel/events"
)

// Model is a Chat Completions server. Like a real one, it refuses a history in
// which a tool call has no result.
type Model struct {
	// URL is the base_url for a provider.
	URL string

	mu       sync.Mutex
	requests []Request
}

// Request is a call that the server accepted.
type Request struct {
	Time     time.Time
	Header   http.Header
	Body     []byte
	Model    string
	Messages []events.Message
	System   []string
	Tools    []string
}

// Prompt returns the latest user message.
func (r Request) Prompt() string { return r.turn()[0].Text }

// Results returns the tool outputs since the latest user message.
func (r Request) Results() []string {
	var results []string
	for _, m := range r.turn() {
		if m.Role == events.RoleTool {
			results = append(results, m.Text)
		}
	}
	return results
}

func (r Request) turn() []events.Message {
	for i, m := range slices.Backward(r.Messages) {
		if m.Role == events.RoleUser {
			return r.Messages[i:]
		}
	}
	return []events.Message{{}}
}

// NewModel starts a server. A handler that neither finishes nor fails cuts its stream.
func NewModel(t testing.TB, handle func(Request, *Reply)) *Model {
	m := &Model{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		reply := &Reply{Context: r.Context(), w: w}
		body, err := io.ReadAll(r.Body)
		if err != nil {
			return // The caller was killed.
		}
		req, err := readRequest(r, body)
		if err == nil {
			err = CheckHistory(req.Messages)
		}
		if err != nil {
			t.Errorf("the model server refuses a request: %v", err)
			reply.Fail(http.StatusBadRequest, err.Error())
			return
		}
		m.mu.Lock()
		m.requests = append(m.requests, req)
		m.mu.Unlock()
		handle(req, reply)
	}))
	t.Cleanup(func() { server.CloseClientConnections(); server.Close() })
	m.URL = server.URL + "/v1"
	return m
}

// Requests returns the calls so far.
func (m *Model) Requests() []Request {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.requests)
}

type function struct {
	Name      string `json:"name"`
	Arguments string `json:"arguments"`
}

type toolCall struct {
	Index    int      `json:"index"`
	ID       string   `json:"id"`
	Function function `json:"function"`
}

func readRequest(r *http.Request, body []byte) (Request, error) {
	var wire struct {
		Model    string
		Tools    []toolCall
		Messages []struct {
			Role      events.Role
			Content   json.RawMessage
			CallID    string     `json:"tool_call_id"`
			ToolCalls []toolCall `json:"tool_calls"`
		}
	}
	if err := json.Unmarshal(body, &wire); err != nil {
		return Request{}, err
	}
	req := Request{Time: time.Now(), Header: r.Header, Body: body, Model: wire.Model}
	for _, tool := range wire.Tools {
		req.Tools = append(req.Tools, tool.Function.Name)
	}
	for _, w := range wire.Messages {
		m := events.Message{Role: w.Role, CallID: w.CallID, Text: string(w.Content)}
		_ = json.Unmarshal(w.Content, &m.Text) // Content in parts stays as JSON.
		for _, c := range w.ToolCalls {
			m.ToolCalls = append(m.ToolCalls, events.ToolCall{CallID: c.ID, Name: c.Function.Name, Arguments: []byte(c.Function.Arguments)})
		}
		if w.Role == "system" {
			req.System = append(req.System, m.Text)
		} else {
			req.Messages = append(req.Messages, m)
		}
	}
	return req, nil
}

// Reply streams an answer. Its context ends when the caller hangs up.
type Reply struct {
	context.Context
	w http.ResponseWriter
}

// Text streams a piece of the answer.
func (r *Reply) Text(piece string) {
	encoded, _ := json.Marshal(piece)
	r.event(`{"choices":[{"index":0,"delta":{"content":%s}}]}`, encoded)
}

// Reason streams a piece of reasoning.
func (r *Reply) Reason(piece string) {
	encoded, _ := json.Marshal(piece)
	r.event(`{"choices":[{"index":0,"delta":{"reasoning_content":%s}}]}`, encoded)
}

// Say streams the rest of the answer, and finishes.
func (r *Reply) Say(pieces ...string) {
	for _, piece := range pieces {
		r.Text(piece)
	}
	r.Finish("stop")
}

// Call calls tools, given as name and arguments in turn, and finishes. Every
// step has the same ids, as some servers send them.
func (r *Reply) Call(namesAndArguments ...string) {
	for i, pair := range slices.Collect(slices.Chunk(namesAndArguments, 2)) {
		call, _ := json.Marshal(toolCall{Index: i, ID: fmt.Sprint("id", i), Function: function{pair[0], pair[1]}})
		r.event(`{"choices":[{"index":0,"delta":{"tool_calls":[%s]}}]}`, call)
	}
	r.Finish("tool_calls")
}

// Arguments streams a piece of the arguments of the answer's only call.
func (r *Reply) Arguments(name, piece string) {
	call, _ := json.Marshal(toolCall{ID: "id0", Function: function{name, piece}})
	r.event(`{"choices":[{"index":0,"delta":{"tool_calls":[%s]}}]}`, call)
}

// Finish ends the stream, with 100 tokens in and 10 out.
func (r *Reply) Finish(reason string) {
	r.event(`{"choices":[{"index":0,"delta":{},"finish_reason":"%s"}]}`, []byte(reason))
	r.event("%s", []byte(`{"choices":[],"usage":{"prompt_tokens":100,"completion_tokens":10}}`))
	r.event("%s", []byte("[DONE]"))
}

// Header returns the reply's headers, to set before anything is sent.
func (r *Reply) Header() http.Header { return r.w.Header() }

// Fail answers with an error.
func (r *Reply) Fail(status int, message string) {
	encoded, _ := json.Marshal(message)
	r.w.Header().Set("Content-Type", "application/json")
	r.w.WriteHeader(status)
	fmt.Fprintf(r.w, `{"error":{"message":%s}}`, encoded)
}

func (r *Reply) event(format string, value []byte) {
	r.w.Header().Set("Content-Type", "text/event-stream")
	fmt.Fprintf(r.w, "data: "+format+"\n\n", value)
	_ = http.NewResponseController(r.w).Flush()
}
