package gemini

import (
	"encoding/json"
	"maps"
	"math"
	"strings"

	"google.golang.org/genai"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/wire"
)

// unsigned stands in for the signature of a call that another model made.
const unsigned = "skip_thought_signature_validator"

type content struct {
	Role  string        `json:"role"`
	Parts []wire.Object `json:"parts"`
}

type functionCall struct {
	ID   string          `json:"id,omitempty"`
	Name string          `json:"name"`
	Args json.RawMessage `json:"args,omitempty"`
}

func takes(mediaType string) bool {
	return wire.IsImageOrPDF(mediaType) && mediaType != "image/gif" || mediaType == "image/heic" || mediaType == "image/heif" ||
		strings.HasPrefix(mediaType, "audio/") || strings.HasPrefix(mediaType, "video/")
}

// config returns the whole request. The contents and schemas go in its extra
// body, where the SDK neither rounds their numbers nor sorts their keys.
func (p *Provider) config(req providers.Request, opts options) (*genai.GenerateContentConfig, error) {
	origin := p.service.Origin(req.Model)
	history, err := wire.History(req.Messages, origin, takes)
	if err != nil {
		return nil, err
	}
	verbatim := map[string]any{"contents": contents(history, origin)}
	config := &genai.GenerateContentConfig{
		MaxOutputTokens: int32(min(req.MaxOutputTokens, math.MaxInt32)),
		SafetySettings:  opts.safety,
		HTTPOptions:     &genai.HTTPOptions{ExtraBody: verbatim},
	}
	if len(req.Tools) > 0 {
		var functions genai.Tool
		for _, tool := range req.Tools {
			schema, err := wire.Parameters(tool)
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
	if opts.topK != nil {
		config.TopK = new(float32(*opts.topK))
	}
	if opts.thinking != (genai.ThinkingConfig{}) {
		config.ThinkingConfig = &opts.thinking
	}
	return config, nil
}

func outputSchema(req providers.Request) (json.RawMessage, bool) {
	if len(req.Tools) > 0 && beforeGemini3(req.Model) {
		return nil, false
	}
	return wire.Rewrite(req.OutputSchema, func(node wire.Object) bool {
		if node["$ref"] != nil {
			// The service allows only keywords such as $defs beside a reference.
			maps.DeleteFunc(node, func(keyword string, _ json.RawMessage) bool {
				return !strings.HasPrefix(keyword, "$") && keyword != "definitions"
			})
		}
		return true
	})
}

func contents(history []events.Message, origin wire.Origin) []content {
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

func textPart(text string) wire.Object { return wire.Object{"text": wire.JSON(text)} }

func userParts(m events.Message) []wire.Object {
	var parts []wire.Object
	for _, a := range m.Attachments {
		parts = append(parts, wire.Object{"inlineData": wire.JSON(genai.Blob{MIMEType: a.MediaType, Data: a.Data})})
	}
	if m.Text != "" {
		parts = append(parts, textPart(m.Text))
	}
	return parts
}

func resultPart(m events.Message, withID bool) wire.Object {
	key := "output"
	if m.Failed {
		key = "error"
	}
	result := genai.FunctionResponse{Name: m.Name, Response: wire.Object{key: wire.JSON(m.Text)}.Fields()}
	if withID {
		result.ID = m.CallID
	}
	return wire.Object{"functionResponse": wire.JSON(result)}
}

// modelParts replays the model's own parts in order, with the message's calls in
// the places of the ones that it made.
func modelParts(m events.Message, origin wire.Origin, hasID map[string]bool) []wire.Object {
	parts, ok := wire.Unseal[[]wire.Object](origin, m)
	if !ok {
		parts = foreignParts(m)
	}
	calls := m.ToolCalls
	for _, part := range parts {
		var made functionCall
		if len(calls) == 0 || json.Unmarshal(part["functionCall"], &made) != nil {
			continue
		}
		call := functionCall{Name: calls[0].Name, Args: calls[0].Arguments}
		if made.ID != "" {
			call.ID, hasID[calls[0].CallID] = calls[0].CallID, true
		}
		part["functionCall"], calls = wire.JSON(call), calls[1:]
	}
	if wire.Silent(m) {
		parts = append(parts, textPart(wire.NoAnswer))
	}
	return parts
}

func foreignParts(m events.Message) []wire.Object {
	var parts []wire.Object
	if !wire.Blank(m.Text) {
		parts = append(parts, textPart(m.Text))
	}
	for i := range m.ToolCalls {
		part := wire.Object{"functionCall": wire.JSON(functionCall{})}
		if i == 0 {
			part["thoughtSignature"] = wire.JSON(unsigned)
		}
		parts = append(parts, part)
	}
	return parts
}
