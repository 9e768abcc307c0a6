package anthropic

import (
	"encoding/base64"
	"encoding/json"
	"maps"
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/llm"
)

// request is the body of a call to the Messages API.
type request struct {
	Model        string         `json:"model"`
	MaxTokens    int64          `json:"max_tokens"`
	Stream       bool           `json:"stream,omitzero"`
	Speed        string         `json:"speed,omitzero"`
	Thinking     thinkingConfig `json:"thinking,omitzero"`
	OutputConfig outputConfig   `json:"output_config,omitzero"`
	CacheControl cacheControl   `json:"cache_control"`
	System       []textBlock    `json:"system,omitzero"`
	Tools        []tool         `json:"tools,omitzero"`
	Messages     []message      `json:"messages,omitzero"`
}

type thinkingConfig struct {
	Type         llm.Toggle `json:"type"`
	BudgetTokens int64      `json:"budget_tokens,omitzero"`
	Display      string     `json:"display,omitzero"`
}

type outputConfig struct {
	Effort string        `json:"effort,omitzero"`
	Format *outputFormat `json:"format,omitzero"`
}

type outputFormat struct {
	Type   string          `json:"type"`
	Schema json.RawMessage `json:"schema"`
}

type message struct {
	Role    string            `json:"role"`
	Content []json.RawMessage `json:"content"`
}

// The JSON of these types goes into state.Prefix, which is stored. A change to
// their fields, or to the order of them, would cost open sessions their thinking.
type (
	cacheControl struct {
		Type string `json:"type"`
	}
	tool struct {
		InputSchema llm.Object `json:"input_schema"`
		Name        string     `json:"name"`
		Description string     `json:"description"`
	}
	textBlock struct {
		Text         string       `json:"text"`
		CacheControl cacheControl `json:"cache_control,omitzero"`
		Type         string       `json:"type"`
	}
	fileBlock struct {
		Source fileSource `json:"source"`
		Type   string     `json:"type"`
	}
	fileSource struct {
		Data      string `json:"data"`
		MediaType string `json:"media_type"`
		Type      string `json:"type"`
	}
	toolUseBlock struct {
		ID    string          `json:"id"`
		Input json.RawMessage `json:"input"`
		Name  string          `json:"name"`
		Type  string          `json:"type"`
	}
	toolResultBlock struct {
		ToolUseID string      `json:"tool_use_id"`
		IsError   bool        `json:"is_error"`
		Content   []textBlock `json:"content"`
		Type      string      `json:"type"`
	}
)

// cached asks the service to cache the prompt up to where it is set.
var cached = cacheControl{Type: "ephemeral"}

func text(s string) textBlock { return textBlock{Type: "text", Text: s} }

// request also returns the digest of all that comes before the answer.
func (p *Provider) request(req providers.Request, opts options) (body request, prefix string, err error) {
	body = request{
		Model:        req.Model,
		MaxTokens:    opts.maxTokens,
		Stream:       req.OnDelta != nil,
		Speed:        opts.speed,
		Thinking:     opts.thinking,
		OutputConfig: outputConfig{Effort: opts.effort},
		CacheControl: cached,
	}
	model := generationOf(req.Model)
	schema := enforceable(req.OutputSchema)
	if schema != nil && model.takesSchema() {
		body.OutputConfig.Format = &outputFormat{Type: "json_schema", Schema: schema}
	}
	for _, part := range p.service.System(req) {
		body.System = append(body.System, text(part))
	}
	if n := len(body.System); n > 0 {
		// The request's own breakpoint follows the conversation. Sessions share this one.
		body.System[n-1].CacheControl = cached
	}
	for _, spec := range req.Tools {
		schema, err := llm.Parameters(spec)
		if err != nil {
			return body, "", err
		}
		body.Tools = append(body.Tools, tool{Name: spec.Name, Description: spec.Description, InputSchema: schema})
	}

	origin := p.service.Origin(req.Model)
	history, err := llm.History(req.Messages, origin, llm.ClaudeMedia.For(req))
	if err != nil {
		return body, "", err
	}
	prefix = naming.Digest(string(llm.JSON(body.System)), string(llm.JSON(body.Tools)), string(llm.JSON(opts.extra)))
	for _, m := range history {
		next := message{Role: "user"}
		switch m.Role {
		case events.RoleUser:
			next.Content = userBlocks(m)
		case events.RoleTool:
			result := toolResultBlock{Type: "tool_result", ToolUseID: m.CallID, IsError: m.Failed, Content: []textBlock{text(m.Text)}}
			next.Content = []json.RawMessage{llm.JSON(result)}
		case events.RoleAssistant:
			own, _ := llm.LoadState[state](origin, m)
			if model.bindsThinking() && own.Prefix != prefix {
				own.Blocks = slices.DeleteFunc(own.Blocks, isThinking)
			}
			next = message{Role: "assistant", Content: assistantBlocks(m, own.Blocks)}
		}
		prefix = naming.Digest(prefix, string(llm.JSON(next.Content)))
		body.add(next)
	}
	return body, prefix, nil
}

// add appends a message. It joins user messages that follow one another, since
// the results of a step's calls must all be in one.
func (r *request) add(m message) {
	last := len(r.Messages) - 1
	if last >= 0 && m.Role == "user" && r.Messages[last].Role == "user" {
		r.Messages[last].Content = append(r.Messages[last].Content, m.Content...)
		return
	}
	r.Messages = append(r.Messages, m)
}

func userBlocks(m events.Message) []json.RawMessage {
	var blocks []json.RawMessage
	for _, a := range m.Attachments {
		data := base64.StdEncoding.EncodeToString(a.Data)
		file := fileBlock{Type: "image", Source: fileSource{Type: "base64", MediaType: a.MediaType, Data: data}}
		if a.MediaType == llm.PDF {
			file.Type = "document"
		}
		blocks = append(blocks, llm.JSON(file))
	}
	if m.Text != "" {
		blocks = append(blocks, llm.JSON(text(m.Text)))
	}
	return blocks
}

// assistantBlocks replays the model's own blocks in order. Their calls take the
// ids, names and arguments that the message has, which the loop may have changed.
func assistantBlocks(m events.Message, own []llm.Object) []json.RawMessage {
	var blocks []json.RawMessage
	if len(own) == 0 && !llm.Blank(m.Text) {
		blocks = append(blocks, llm.JSON(text(m.Text)))
	}
	calls := m.ToolCalls
	for _, block := range own {
		if block.String("type") == "tool_use" && len(calls) > 0 {
			block["id"], block["name"], block["input"] = llm.JSON(calls[0].CallID), llm.JSON(calls[0].Name), calls[0].Arguments
			calls = calls[1:]
		}
	}
	blocks = append(blocks, storedBlocks(own)...)
	for _, call := range calls {
		blocks = append(blocks, llm.JSON(toolUseBlock{Type: "tool_use", ID: call.CallID, Name: call.Name, Input: call.Arguments}))
	}
	if llm.Silent(m) {
		blocks = append(blocks, llm.JSON(text(llm.NoAnswer)))
	}
	return blocks
}

// storedBlocks encodes blocks that the service sent, less blank text, which it refuses.
func storedBlocks(objects []llm.Object) []json.RawMessage {
	var blocks []json.RawMessage
	for _, block := range objects {
		if block.String("type") != "text" || !llm.Blank(block.String("text")) {
			blocks = append(blocks, llm.JSON(block))
		}
	}
	return blocks
}

// The service compiles no schema with more of these.
const (
	maxOptional = 24
	maxUnions   = 16
)

// enforceable returns the part of a schema that the service can enforce, or
// nil if that would rule out answers that the schema is meant to allow. The
// caller checks the bounds and patterns that are left out.
func enforceable(schema json.RawMessage) json.RawMessage {
	enforced := []string{"type", "title", "description", "properties", "required", "items", "enum", "const", "anyOf"}
	structural := []string{"$ref", "oneOf", "allOf", "prefixItems", "patternProperties"}
	var optional, unions int
	narrowed, ok := llm.Rewrite(schema, func(node llm.Object) bool {
		if slices.ContainsFunc(structural, func(keyword string) bool { return node[keyword] != nil }) {
			return false
		}
		properties, _ := llm.AsObject(node["properties"])
		for name := range properties {
			if !llm.PortableParameter(name) {
				return false
			}
		}
		additional := string(node["additionalProperties"])
		maps.DeleteFunc(node, func(keyword string, _ json.RawMessage) bool { return !slices.Contains(enforced, keyword) })
		if node["anyOf"] != nil || node["type"] != nil && node.String("type") == "" {
			unions++
		}
		switch {
		case llm.HasType(node, "object"):
			properties, required := llm.CountProperties(node)
			optional += properties - required
			node["additionalProperties"] = llm.JSON(false)
			return additional == "false" || additional == "" && properties > 0 && properties >= required
		case llm.HasType(node, "array"):
			return node["items"] != nil
		}
		return node["type"] != nil || node["anyOf"] != nil || node["enum"] != nil || node["const"] != nil
	})
	if !ok || optional > maxOptional || unions > maxUnions {
		return nil
	}
	return narrowed
}
