package responses

import (
	"cmp"
	"encoding/json"
	"strings"

	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/doors/openai"
	"github.com/keel-agents/keel/internal/text"
)

// body is what Keel reads of a request. Sampling is the agent's to set, so temperature and the like are ignored.
type body struct {
	Model              string          `json:"model"`
	Input              input           `json:"input"`
	Instructions       *string         `json:"instructions"`
	PreviousResponseID string          `json:"previous_response_id"`
	Conversation       conversation    `json:"conversation"`
	Tools              []tool          `json:"tools"`
	ToolChoice         json.RawMessage `json:"tool_choice"`
	Text               textConfig      `json:"text"`

	Metadata   map[string]string `json:"metadata"`
	Stream     bool              `json:"stream"`
	Background bool              `json:"background"`
}

type tool struct {
	Type string `json:"type"`
	openai.Function
	Strict bool `json:"strict"`
}

type textConfig struct {
	Format struct {
		Type   string          `json:"type"`
		Name   string          `json:"name,omitempty"`
		Schema json.RawMessage `json:"schema,omitempty"`
	} `json:"format"`
}

// conversation is a session's name, as a string or in an object.
type conversation struct {
	ID string `json:"id"`
}

func (c *conversation) UnmarshalJSON(raw []byte) error {
	if raw[0] == '"' {
		return json.Unmarshal(raw, &c.ID)
	}
	type object conversation
	return json.Unmarshal(raw, (*object)(c))
}

// input is a list of items, or a string that is the user's message.
type input []inputItem

func (in *input) UnmarshalJSON(raw []byte) error {
	if raw[0] != '"' {
		return json.Unmarshal(raw, (*[]inputItem)(in))
	}
	*in = input{{Role: "user"}}
	return json.Unmarshal(raw, &(*in)[0].Content)
}

type inputItem struct {
	Type    string         `json:"type"`
	Role    string         `json:"role"`
	Content openai.Content `json:"content"`

	CallID    string         `json:"call_id"`
	Name      string         `json:"name"`
	Arguments string         `json:"arguments"`
	Output    openai.Content `json:"output"`

	ApprovalRequestID string `json:"approval_request_id"`
	Approve           *bool  `json:"approve"`
	Reason            string `json:"reason"`
}

func (b body) fill(req *openai.Request) error {
	if b.Conversation.ID != "" && b.PreviousResponseID != "" {
		return doors.Invalid("give conversation or previous_response_id, and not both")
	}
	req.Agent, req.Session, req.Labels = b.Model, cmp.Or(b.Conversation.ID, req.Session), b.Metadata
	if b.Instructions != nil {
		req.AddInstructions(*b.Instructions)
	}
	errs := []error{req.SetFormat(b.Text.Format.Type, b.Text.Format.Schema)}
	for _, t := range b.Tools {
		errs = append(errs, req.AddTool(t.Type, t.Function, b.ToolChoice))
	}
	for _, item := range b.Input {
		if item.Role == "assistant" && b.Conversation.ID != "" {
			return doors.Invalid("a conversation keeps its own answers, so send only what is new; to send them all, name the session in the header Keel-Session")
		}
		errs = append(errs, item.addTo(req))
	}
	return cmp.Or(errs...)
}

func (item inputItem) addTo(req *openai.Request) error {
	switch item.Type {
	case "", "message":
		return req.AddMessage(item.Role, item.Content)
	case "function_call":
		return req.AddCall(item.CallID, item.Name, item.Arguments)
	case "function_call_output":
		return req.AddResult(item.CallID, item.Output)
	case "mcp_approval_response":
		if item.Approve == nil {
			return doors.Invalid("an mcp_approval_response needs approve, which is true or false")
		}
		req.AddVerdict(strings.TrimPrefix(item.ApprovalRequestID, approvalPrefix), *item.Approve, item.Reason)
		return nil
	case "reasoning", "mcp_call", "mcp_approval_request":
		return nil // They are from an earlier response, and only a session keeps the agent's own work.
	}
	return doors.Invalid("the input has an item of the type %q; send messages, function calls and their outputs, and approvals, each in full", text.Line(item.Type, 40))
}

// echoIn repeats a request's settings in its response.
func (b body) echoIn(r *response) {
	r.Background, r.Instructions, r.Tools = b.Background, b.Instructions, append([]tool{}, b.Tools...)
	if b.PreviousResponseID != "" {
		r.PreviousResponseID = &b.PreviousResponseID
	}
	if b.Text.Format.Type != "" {
		r.Text = b.Text
	}
}
