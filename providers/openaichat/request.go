package openaichat

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/llm"
)

// request is the body of a call to Chat Completions.
type request struct {
	Model               string         `json:"model"`
	Messages            []message      `json:"messages,omitzero"`
	Tools               []tool         `json:"tools,omitzero"`
	ResponseFormat      responseFormat `json:"response_format,omitzero"`
	Temperature         *float64       `json:"temperature,omitzero"`
	MaxTokens           int            `json:"max_tokens,omitzero"`
	MaxCompletionTokens int            `json:"max_completion_tokens,omitzero"`
	ReasoningEffort     string         `json:"reasoning_effort,omitzero"`
	PromptCacheKey      string         `json:"prompt_cache_key,omitzero"`
	Stream              bool           `json:"stream,omitzero"`
	StreamOptions       struct {
		IncludeUsage bool `json:"include_usage"`
	} `json:"stream_options,omitzero"`

	// DeepSeek's own.
	Thinking struct {
		Type llm.Toggle `json:"type"`
	} `json:"thinking,omitzero"`

	// Qwen's own.
	EnableThinking *bool  `json:"enable_thinking,omitzero"`
	ThinkingBudget *int32 `json:"thinking_budget,omitzero"`
	EnableSearch   *bool  `json:"enable_search,omitzero"`
}

type message struct {
	Role string `json:"role"`
	// Content is a string, or a list of contentPart.
	Content    json.RawMessage `json:"content,omitzero"`
	ToolCalls  []toolCall      `json:"tool_calls,omitzero"`
	ToolCallID string          `json:"tool_call_id,omitzero"`

	// Reasoning goes back in the field that it came in.
	Reasoning        *string      `json:"reasoning,omitzero"`
	ReasoningContent *string      `json:"reasoning_content,omitzero"`
	ReasoningDetails []llm.Object `json:"reasoning_details,omitempty"`
}

type contentPart struct {
	Type     string `json:"type"`
	Text     string `json:"text,omitzero"`
	ImageURL struct {
		URL string `json:"url"`
	} `json:"image_url,omitzero"`
	File struct {
		Filename string `json:"filename"`
		Data     string `json:"file_data"`
	} `json:"file,omitzero"`
}

type toolCall struct {
	Type     string `json:"type"`
	ID       string `json:"id"`
	Function struct {
		Name      string `json:"name"`
		Arguments string `json:"arguments"`
	} `json:"function"`
	ExtraContent json.RawMessage `json:"extra_content,omitzero"`
}

type tool struct {
	Type     string   `json:"type"`
	Function function `json:"function"`
}

type function struct {
	Name        string     `json:"name"`
	Description string     `json:"description"`
	Parameters  llm.Object `json:"parameters"`
}

type responseFormat struct {
	Type       string       `json:"type"`
	JSONSchema *namedSchema `json:"json_schema,omitzero"`
}

type namedSchema struct {
	Name   string     `json:"name"`
	Strict bool       `json:"strict"`
	Schema llm.Object `json:"schema"`
}

func (p *chat) request(req providers.Request, opts options) (request, error) {
	messages, err := p.messages(req)
	if err != nil {
		return request{}, err
	}
	body := request{
		Model:           req.Model,
		Messages:        messages,
		ResponseFormat:  p.responseFormat(req, opts),
		Temperature:     req.Temperature,
		ReasoningEffort: opts.effort,
	}
	for _, spec := range req.Tools {
		schema, err := llm.Parameters(spec)
		if err != nil {
			return request{}, err
		}
		body.Tools = append(body.Tools, tool{"function", function{Name: spec.Name, Description: spec.Description, Parameters: schema}})
	}
	// Some of Qwen's models think only in a stream.
	if req.OnDelta != nil || p.dialect == qwen && opts.thinking == llm.On {
		body.Stream, body.StreamOptions.IncludeUsage = true, true
	}
	if p.reachesOpenAI(req.Model) {
		body.MaxCompletionTokens = req.MaxOutputTokens
		if req.CacheKey != "" {
			body.PromptCacheKey = naming.Digest(req.CacheKey)
		}
	} else {
		body.MaxTokens = req.MaxOutputTokens
	}
	switch p.dialect {
	case deepSeek:
		body.Thinking.Type = opts.thinking
	case qwen:
		body.EnableThinking, body.ThinkingBudget, body.EnableSearch = enabled(opts.thinking), opts.thinkingBudget, enabled(opts.search)
	}
	return body, nil
}

// enabled returns nil for a setting that is left to the service.
func enabled(setting llm.Toggle) *bool {
	if setting == "" {
		return nil
	}
	return new(setting == llm.On)
}

var openAIModel = regexp.MustCompile(`^(gpt-|o)\d`)

// reachesOpenAI reports whether a request ends at OpenAI, if only through a
// proxy. Other servers refuse or ignore its newer fields.
func (p *chat) reachesOpenAI(model string) bool {
	return p.dialect == standard && (p.service.AtOpenAI() || openAIModel.MatchString(model))
}

func (p *chat) responseFormat(req providers.Request, opts options) responseFormat {
	schema, ok := llm.ObjectSchema(req.OutputSchema)
	mentionsJSON := func(part string) bool { return strings.Contains(strings.ToLower(part), "json") }
	switch {
	case !ok:
	case len(req.Tools) > 0 && !p.reachesOpenAI(req.Model):
		// Other servers enforce a format with a grammar that rules out tool calls.
	case p.dialect == standard:
		return responseFormat{Type: "json_schema", JSONSchema: &namedSchema{Name: "answer", Schema: schema, Strict: llm.Strict(req.OutputSchema)}}
	case p.dialect == qwen && opts.thinking == llm.On:
	case slices.ContainsFunc(req.System, mentionsJSON):
		// DeepSeek and Qwen promise JSON but no schema, and only to a prompt that asks for it.
		return responseFormat{Type: "json_object"}
	}
	return responseFormat{}
}

// maxMistralImages is how many images go to one of Mistral's models, which take few.
const maxMistralImages = 8

// media returns the attachments that the model is known to take.
func (p *chat) media(req providers.Request) llm.Media {
	media := llm.CommonMedia
	switch {
	case p.reachesOpenAI(req.Model):
		media = llm.OpenAIMedia
	case p.service.IsMistral(req.Model):
		media.MaxImages = maxMistralImages
	}
	media.PDF = media.PDF || p.service.At("openrouter.ai")
	return media.For(req)
}

func (p *chat) messages(req providers.Request) ([]message, error) {
	origin := p.service.Origin(req.Model)
	history, err := llm.History(req.Messages, origin, p.media(req))
	if err != nil {
		return nil, err
	}
	var messages []message
	// Many chat templates take only one system message.
	if system := p.service.System(req); len(system) > 0 {
		messages = append(messages, message{Role: "system", Content: llm.JSON(strings.Join(system, "\n\n"))})
	}
	for _, m := range llm.Alternate(history, p.mergeUsers) {
		switch m.Role {
		case events.RoleUser:
			messages = append(messages, userMessage(m))
		case events.RoleAssistant:
			messages = append(messages, p.assistantMessage(m, origin))
		case events.RoleTool:
			messages = append(messages, message{Role: "tool", Content: llm.JSON(m.Text), ToolCallID: m.CallID})
		}
	}
	return messages, nil
}

func userMessage(m events.Message) message {
	if len(m.Attachments) == 0 {
		return message{Role: "user", Content: llm.JSON(m.Text)}
	}
	var parts []contentPart
	if m.Text != "" {
		parts = append(parts, contentPart{Type: "text", Text: m.Text})
	}
	for _, a := range m.Attachments {
		var part contentPart
		if a.MediaType == llm.PDF {
			part.Type, part.File.Filename, part.File.Data = "file", a.Name, llm.DataURL(a)
		} else {
			part.Type, part.ImageURL.URL = "image_url", llm.DataURL(a)
		}
		parts = append(parts, part)
	}
	return message{Role: "user", Content: llm.JSON(parts)}
}

func (p *chat) assistantMessage(m events.Message, origin llm.Origin) message {
	own, _ := llm.LoadState[state](origin, m)
	out := message{Role: "assistant", ReasoningDetails: own.Details}
	if llm.Silent(m) {
		m.Text = llm.NoAnswer
	}
	if m.Text != "" || p.dialect != standard {
		out.Content = llm.JSON(m.Text)
	}
	for i, made := range m.ToolCalls {
		call := toolCall{Type: "function", ID: made.CallID, ExtraContent: own.CallExtras[i]}
		call.Function.Name, call.Function.Arguments = made.Name, string(made.Arguments)
		out.ToolCalls = append(out.ToolCalls, call)
	}
	if p.dialect == deepSeek {
		out.ReasoningContent = new("") // required even in another vendor's turn
	}
	switch own.ReasoningField {
	case "reasoning":
		out.Reasoning = &m.Reasoning
	case "reasoning_content":
		out.ReasoningContent = &m.Reasoning
	}
	return out
}
