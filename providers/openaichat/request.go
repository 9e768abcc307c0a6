package openaichat

import (
	"regexp"
	"slices"
	"strings"

	sdk "github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/shared"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/wire"
)

var openAIModel = regexp.MustCompile(`^(gpt-|o)\d`)

// reachesOpenAI reports whether a request ends at OpenAI, if only through a
// proxy. Other servers refuse or ignore its newer fields.
func (p *chat) reachesOpenAI(model string) bool {
	return p.dialect == standard && (p.service.AtOpenAI() || openAIModel.MatchString(model))
}

// streams reports whether to ask for a stream. Some of Qwen's models think in no other mode.
func (p *chat) streams(req providers.Request, opts options) bool {
	return req.OnDelta != nil || p.dialect == qwen && opts.thinking == wire.On
}

func (p *chat) params(req providers.Request, opts options) (params sdk.ChatCompletionNewParams, err error) {
	params.Model, params.ReasoningEffort = req.Model, opts.effort
	params.ResponseFormat = p.responseFormat(req, opts)
	params.SetExtraFields(opts.vendorFields(p.dialect).Fields())
	if params.Messages, err = p.messages(req); err != nil {
		return params, err
	}
	for _, tool := range req.Tools {
		schema, err := wire.Parameters(tool)
		if err != nil {
			return params, err
		}
		params.Tools = append(params.Tools, sdk.ChatCompletionFunctionTool(shared.FunctionDefinitionParam{
			Name: tool.Name, Description: sdk.String(tool.Description), Parameters: schema.Fields(),
		}))
	}
	if req.Temperature != nil {
		params.Temperature = sdk.Float(*req.Temperature)
	}
	if p.streams(req, opts) {
		params.StreamOptions.IncludeUsage = sdk.Bool(true)
	}
	limit := &params.MaxTokens
	if p.reachesOpenAI(req.Model) {
		limit = &params.MaxCompletionTokens
		if req.CacheKey != "" {
			params.PromptCacheKey = sdk.String(naming.Digest(req.CacheKey))
		}
	}
	if req.MaxOutputTokens > 0 {
		*limit = sdk.Int(int64(req.MaxOutputTokens))
	}
	return params, nil
}

func (p *chat) responseFormat(req providers.Request, opts options) (format sdk.ChatCompletionNewParamsResponseFormatUnion) {
	schema, ok := wire.ObjectSchema(req.OutputSchema)
	mentionsJSON := func(part string) bool { return strings.Contains(strings.ToLower(part), "json") }
	switch {
	case !ok:
	case len(req.Tools) > 0 && !p.reachesOpenAI(req.Model):
		// Other servers enforce a format with a grammar that rules out tool calls.
	case p.dialect == standard:
		format.OfJSONSchema = &shared.ResponseFormatJSONSchemaParam{JSONSchema: shared.ResponseFormatJSONSchemaJSONSchemaParam{
			Name: "answer", Schema: schema, Strict: sdk.Bool(wire.Strict(req.OutputSchema)),
		}}
	case p.dialect == qwen && opts.thinking == wire.On:
	case slices.ContainsFunc(req.System, mentionsJSON):
		// DeepSeek and Qwen promise JSON but no schema, and only to a prompt that asks for it.
		format.OfJSONObject = &shared.ResponseFormatJSONObjectParam{}
	}
	return format
}

func (p *chat) messages(req providers.Request) ([]sdk.ChatCompletionMessageParamUnion, error) {
	takes := wire.IsImage
	if p.reachesOpenAI(req.Model) || p.service.At("openrouter.ai") {
		takes = wire.IsImageOrPDF
	}
	origin := p.service.Origin(req.Model)
	history, err := wire.History(req.Messages, origin, takes)
	if err != nil {
		return nil, err
	}
	if p.mergeUsers {
		history = mergeUsers(history)
	}
	var messages []sdk.ChatCompletionMessageParamUnion
	for _, part := range p.service.System(req) {
		messages = append(messages, sdk.SystemMessage(part))
	}
	for _, m := range history {
		switch m.Role {
		case events.RoleUser:
			messages = append(messages, userMessage(m))
		case events.RoleAssistant:
			messages = append(messages, p.assistantMessage(m, origin))
		case events.RoleTool:
			messages = append(messages, sdk.ToolMessage(m.Text, m.CallID))
		}
	}
	return messages, nil
}

func mergeUsers(history []events.Message) []events.Message {
	var merged []events.Message
	for _, m := range history {
		if last := len(merged) - 1; last >= 0 && m.Role == events.RoleUser && merged[last].Role == m.Role {
			merged[last].Text += "\n\n" + m.Text
			merged[last].Attachments = slices.Concat(merged[last].Attachments, m.Attachments)
			continue
		}
		merged = append(merged, m)
	}
	return merged
}

func userMessage(m events.Message) sdk.ChatCompletionMessageParamUnion {
	if len(m.Attachments) == 0 {
		return sdk.UserMessage(m.Text)
	}
	var parts []sdk.ChatCompletionContentPartUnionParam
	if m.Text != "" {
		parts = append(parts, sdk.TextContentPart(m.Text))
	}
	for _, a := range m.Attachments {
		if a.MediaType == wire.PDF {
			parts = append(parts, sdk.FileContentPart(sdk.ChatCompletionContentPartFileFileParam{
				Filename: sdk.String(a.Name), FileData: sdk.String(wire.DataURL(a)),
			}))
		} else {
			parts = append(parts, sdk.ImageContentPart(sdk.ChatCompletionContentPartImageImageURLParam{URL: wire.DataURL(a)}))
		}
	}
	return sdk.UserMessage(parts)
}

func (p *chat) assistantMessage(m events.Message, origin wire.Origin) sdk.ChatCompletionMessageParamUnion {
	own, _ := wire.Unseal[state](origin, m)
	var message sdk.ChatCompletionAssistantMessageParam
	if wire.Silent(m) {
		m.Text = wire.NoAnswer
	}
	if m.Text != "" || p.dialect != standard {
		message.Content.OfString = sdk.String(m.Text)
	}
	for i, call := range m.ToolCalls {
		param := &sdk.ChatCompletionMessageFunctionToolCallParam{
			ID:       call.CallID,
			Function: sdk.ChatCompletionMessageFunctionToolCallFunctionParam{Name: call.Name, Arguments: string(call.Arguments)},
		}
		if extra := own.CallExtras[i]; extra != nil {
			param.SetExtraFields(wire.Object{"extra_content": extra}.Fields())
		}
		message.ToolCalls = append(message.ToolCalls, sdk.ChatCompletionMessageToolCallUnionParam{OfFunction: param})
	}

	reasoning := wire.Object{}
	if p.dialect == deepSeek {
		reasoning["reasoning_content"] = wire.JSON("") // demanded even of another vendor's turn
	}
	if own.ReasoningField != "" {
		reasoning[own.ReasoningField] = wire.JSON(m.Reasoning)
	}
	if len(own.Details) > 0 {
		reasoning["reasoning_details"] = wire.JSON(own.Details)
	}
	message.SetExtraFields(reasoning.Fields())
	return sdk.ChatCompletionMessageParamUnion{OfAssistant: &message}
}
