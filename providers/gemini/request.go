package gemini

import (
	"encoding/json"
	"maps"
	"math"
	"strings"

	"google.golang.org/genai"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/llm"
	"github.com/keel-agents/keel/providers/settings"
)

// unsigned is the placeholder for the signature of a call that another model made.
const unsigned = "skip_thought_signature_validator"

type content struct {
	Role  string       `json:"role"`
	Parts []llm.Object `json:"parts"`
}

type functionCall struct {
	ID   string          `json:"id,omitempty"`
	Name string          `json:"name"`
	Args json.RawMessage `json:"args,omitempty"`
}

// config returns the whole request. The contents and schemas go in its extra
// body, where the SDK neither rounds their numbers nor sorts their keys.
func (p *Provider) config(req providers.Request, opts settings.Gemini) (*genai.GenerateContentConfig, error) {
	origin := p.service.Origin(req.Model)
	history, err := llm.History(req.Messages, origin, llm.GeminiMedia.For(req))
	if err != nil {
		return nil, err
	}
	verbatim := map[string]any{"contents": contents(history, origin)}
	config := &genai.GenerateContentConfig{
		MaxOutputTokens: int32(min(req.MaxOutputTokens, math.MaxInt32)),
		ThinkingConfig:  thinking(opts),
		HTTPOptions:     &genai.HTTPOptions{ExtraBody: verbatim},
	}
	if len(opts.Extra) > 0 {
		config.HTTPOptions.ExtrasRequestProvider = func(body map[string]any) map[string]any {
			merged, _ := llm.AsObject(llm.Merge(llm.JSON(body), opts.Extra))
			return merged.Fields()
		}
	}
	if len(req.Tools) > 0 {
		var functions genai.Tool
		for _, tool := range req.Tools {
			schema, err := llm.Parameters(tool)
			if err != nil {
				return nil, err
			}
			functions.FunctionDeclarations = append(functions.FunctionDeclarations,
				&genai.FunctionDeclaration{Name: tool.Name, Description: tool.Description, ParametersJsonSchema: schema})
		}
		verbatim["tools"] = []genai.Tool{functions}
	}
	if schema, ok := outputSchema(req); ok {
		config.ResponseMIMEType = "application/json"
		verbatim["generationConfig"] = map[string]any{"responseJsonSchema": schema}
	}
	if system := p.service.System(req); len(system) > 0 {
		config.SystemInstruction = &genai.Content{}
		for _, part := range system {
			config.SystemInstruction.Parts = append(config.SystemInstruction.Parts, genai.NewPartFromText(part))
		}
	}
	if req.Temperature != nil {
		config.Temperature = new(float32(*req.Temperature))
	}
	if opts.TopK != nil {
		config.TopK = new(float32(*opts.TopK))
	}
	for _, s := range opts.Safety {
		config.SafetySettings = append(config.SafetySettings,
			&genai.SafetySetting{Category: genai.HarmCategory(s.Category), Threshold: genai.HarmBlockThreshold(s.Threshold)})
	}
	return config, nil
}

// thinking returns nil if the options leave it to the service.
func thinking(opts settings.Gemini) *genai.ThinkingConfig {
	switch {
	case opts.ThinkingLevel != "":
		return &genai.ThinkingConfig{ThinkingLevel: genai.ThinkingLevel(opts.ThinkingLevel), IncludeThoughts: true}
	case opts.ThinkingBudget != nil:
		return &genai.ThinkingConfig{ThinkingBudget: opts.ThinkingBudget, IncludeThoughts: *opts.ThinkingBudget != 0}
	}
	return nil
}

func outputSchema(req providers.Request) (json.RawMessage, bool) {
	if len(req.Tools) > 0 && settings.BeforeGemini3(req.Model) {
		return nil, false
	}
	return llm.Rewrite(req.OutputSchema, func(node llm.Object) bool {
		if node["$ref"] != nil {
			// The service allows only keywords such as $defs beside a reference.
			maps.DeleteFunc(node, func(keyword string, _ json.RawMessage) bool {
				return !strings.HasPrefix(keyword, "$") && keyword != "definitions"
			})
		}
		return true
	})
}

func contents(history []events.Message, origin llm.Origin) []content {
	var contents []content
	// A result names its call's id only if the service gave it one.
	hasID := map[string]bool{}
	for i, m := range history {
		switch m.Role {
		case events.RoleUser:
			contents = append(contents, content{genai.RoleUser, userParts(m)})
		case events.RoleAssistant:
			contents = append(contents, content{genai.RoleModel, modelParts(m, origin, hasID)})
		case events.RoleTool:
			if history[i-1].Role != events.RoleTool {
				contents = append(contents, content{Role: genai.RoleUser})
			}
			results := &contents[len(contents)-1]
			results.Parts = append(results.Parts, resultPart(m, hasID[m.CallID]))
		}
	}
	return contents
}

func textPart(text string) llm.Object { return llm.Object{"text": llm.JSON(text)} }

func userParts(m events.Message) []llm.Object {
	var parts []llm.Object
	for _, a := range m.Attachments {
		parts = append(parts, llm.Object{"inlineData": llm.JSON(genai.Blob{MIMEType: a.MediaType, Data: a.Data})})
	}
	if m.Text != "" {
		parts = append(parts, textPart(m.Text))
	}
	return parts
}

func resultPart(m events.Message, withID bool) llm.Object {
	key := "output"
	if m.Failed {
		key = "error"
	}
	result := genai.FunctionResponse{Name: m.Name, Response: llm.Object{key: llm.JSON(m.Text)}.Fields()}
	if withID {
		result.ID = m.CallID
	}
	return llm.Object{"functionResponse": llm.JSON(result)}
}

// modelParts replays the model's own parts in order. Their calls take the ids,
// names and arguments that the message has, which the loop may have changed.
func modelParts(m events.Message, origin llm.Origin, hasID map[string]bool) []llm.Object {
	parts, ok := llm.LoadState[[]llm.Object](origin, m)
	if !ok {
		parts = foreignParts(m)
	}
	calls := m.ToolCalls
	for _, part := range parts {
		made, isCall := llm.AsObject(part["functionCall"])
		if !isCall || len(calls) == 0 {
			continue
		}
		call := functionCall{Name: calls[0].Name, Args: calls[0].Arguments}
		if made.String("id") != "" {
			call.ID, hasID[calls[0].CallID] = calls[0].CallID, true
		}
		part["functionCall"], calls = llm.JSON(call), calls[1:]
	}
	if llm.Silent(m) {
		parts = append(parts, textPart(llm.NoAnswer))
	}
	return parts
}

func foreignParts(m events.Message) []llm.Object {
	var parts []llm.Object
	if !llm.Blank(m.Text) {
		parts = append(parts, textPart(m.Text))
	}
	for i := range m.ToolCalls {
		part := llm.Object{"functionCall": llm.JSON(functionCall{})}
		if i == 0 {
			part["thoughtSignature"] = llm.JSON(unsigned)
		}
		parts = append(parts, part)
	}
	return parts
}
