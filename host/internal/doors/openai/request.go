// Package openai has what the two OpenAI doors, Chat Completions and Responses, share: how a request
// becomes a prompt or an answer, how a repeat of one is recognized, and the shape of errors.
//
// Begin with [Read], and then [Request.Begin] and [Request.Follow]. uis.go has what is known of chat UIs.
package openai

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/httpapi"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// The headers that a chat UI is set up to send.
const (
	// sessionHeader names the session.
	sessionHeader = "Keel-Session"
	// historyHeader, with the value "whole", says that the messages are always the whole conversation.
	historyHeader = "Keel-History"
	// taskHeader, unless it is empty, marks a request of the UI's own, as for a title.
	taskHeader = "Keel-Task"
)

// Request is a request to either door. [Read] fills in what the headers say, and the door the rest.
type Request struct {
	Agent, Session string
	// Follows is the run that the messages continue, and Owner whose that is if not the caller's.
	Follows string
	Owner   events.Owner
	// Tools, Schema and Labels go in the prompt.
	Tools  []events.ClientTool
	Schema json.RawMessage
	Labels map[string]string
	// AnswersInText says that the next message in a session answers a question that its run has asked.
	AnswersInText bool

	messages     []events.Message
	instructions []string
	// answers is the results and verdicts since the assistant last spoke.
	answers []doors.Answer
	// whole and task are from their headers, or from what is known of chat UIs.
	whole bool
	task  string
	// trace is the Traceparent, and userAgent the User-Agent.
	trace, userAgent string

	// key is the Idempotency-Key, and digest that of the path, the headers above and the body.
	key, digest string
	// tries is x-stainless-retry-count plus 1, or 0 from a client that is no OpenAI SDK.
	tries int
}

// Read reads a request's headers, and its body into a door's own type.
func Read[T any](w http.ResponseWriter, r *http.Request, body *T) (*Request, error) {
	hash := sha256.New()
	r.Body = struct {
		io.Reader
		io.Closer
	}{io.TeeReader(r.Body, hash), r.Body}
	if err := httpapi.ReadJSON(w, r, body); err != nil {
		return nil, err
	}
	key, err := httpapi.IdempotencyKey(r)
	if err != nil {
		return nil, err
	}
	for _, name := range []string{bus.UserHeader, sessionHeader, taskHeader} {
		// Otherwise all users would be one, all chats would share one session, or none would have tools.
		if value := r.Header.Get(name); strings.HasPrefix(value, "{{") {
			return nil, doors.Invalid("the header %s is %s, which the client should have replaced; check its name, and the client's version", name, text.Line(value, 60))
		}
	}
	history := r.Header.Get(historyHeader)
	if history != "" && history != "whole" {
		return nil, doors.Invalid("the header %s can only be: whole", historyHeader)
	}
	req := &Request{
		Session: r.Header.Get(sessionHeader), whole: history != "", task: r.Header.Get(taskHeader),
		trace: r.Header.Get("Traceparent"), userAgent: r.UserAgent(), key: key,
	}
	req.digest = naming.Digest(r.URL.Path, req.Session, history, req.task, hex.EncodeToString(hash.Sum(nil)))
	if retries, err := strconv.Atoi(r.Header.Get("X-Stainless-Retry-Count")); err == nil {
		req.tries = max(retries, 0) + 1
	}
	return req, nil
}

// HasKey reports whether the request has an Idempotency-Key.
func (r *Request) HasKey() bool { return r.key != "" }

// FromSDK reports whether its client repeats it unasked if no answer comes.
func (r *Request) FromSDK() bool { return r.tries > 0 }

// MayBeRepeat reports whether the request may have been received before.
func (r *Request) MayBeRepeat() bool { return r.key != "" || r.tries > 1 }

// HasAnswers reports whether the request answers any call.
func (r *Request) HasAnswers() bool { return len(r.answers) > 0 }

// AddInstructions adds the text of a system message.
func (r *Request) AddInstructions(s string) {
	if strings.TrimSpace(s) != "" {
		r.instructions = append(r.instructions, s)
	}
}

// AddMessage adds the conversation's next message, from any role but a tool.
func (r *Request) AddMessage(role string, content Content) error {
	said, files, err := content.read()
	if err != nil {
		return err
	}
	switch role {
	case "system", "developer":
		r.AddInstructions(said)
	case "user":
		r.messages = append(r.messages, events.Message{Role: events.RoleUser, Text: said, Attachments: files})
	case "assistant":
		r.messages, r.answers = append(r.messages, events.Message{Role: events.RoleAssistant, Text: said}), nil
	default:
		return doors.Invalid("a message has the role %q; use system, developer, user or assistant", text.Line(role, 40))
	}
	return nil
}

// AddCall adds a call that the assistant made.
func (r *Request) AddCall(id, name, arguments string) error {
	if id == "" || name == "" {
		return doors.Invalid("a function call in the conversation has no id or no name")
	}
	if len(r.messages) == 0 || r.messages[len(r.messages)-1].Role != events.RoleAssistant {
		r.messages = append(r.messages, events.Message{Role: events.RoleAssistant})
	}
	last := &r.messages[len(r.messages)-1]
	last.ToolCalls = append(last.ToolCalls, events.NewToolCall(id, name, arguments))
	return nil
}

// AddResult adds the result of a call.
func (r *Request) AddResult(id string, content Content) error {
	output, files, err := content.read()
	if err != nil {
		return err
	}
	if len(files) > 0 {
		return doors.Invalid("the result of a function can only be text; send a file in a user's message")
	}
	r.messages = append(r.messages, events.Message{Role: events.RoleTool, CallID: id, Text: output})
	r.answers = append(r.answers, doors.Answer{ID: id, Output: output})
	return nil
}

// AddVerdict adds the answer to an approval.
func (r *Request) AddVerdict(id string, approved bool, reason string) {
	r.answers = append(r.answers, doors.Answer{ID: id, Verdict: true, Approved: approved, Reason: reason})
}

// Function is the definition of a caller's tool.
type Function struct {
	Name        string          `json:"name"`
	Description string          `json:"description"`
	Parameters  json.RawMessage `json:"parameters"`
}

// AddTool adds one of the caller's tools, unless its tool_choice is "none".
func (r *Request) AddTool(kind string, f Function, choice json.RawMessage) error {
	if kind != "function" {
		return doors.Invalid("a tool has the type %q, and only function is supported; give the agent its other tools in keel.yaml", text.Line(kind, 40))
	}
	if schema := gjson.ParseBytes(f.Parameters); schema.IsObject() && len(schema.Map()) == 0 {
		f.Parameters = nil // OpenAI takes {} for no parameters.
	}
	if string(choice) != `"none"` {
		r.Tools = append(r.Tools, events.ClientTool{Name: f.Name, Description: f.Description, Parameters: doors.UnlessNull(f.Parameters)})
	}
	return nil
}

// SetFormat sets the schema of the answer, from a response_format or a text.format.
func (r *Request) SetFormat(kind string, schema json.RawMessage) error {
	switch {
	case kind == "", kind == "text":
	case kind == "json_object":
		r.Schema = json.RawMessage(`{"type":"object"}`)
	case kind == "json_schema" && doors.UnlessNull(schema) != nil:
		r.Schema = schema
	default:
		return doors.Invalid("the answer's format must be text, json_object, or json_schema with a schema")
	}
	return nil
}
