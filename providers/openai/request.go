package openai

import (
	"strings"

	"github.com/openai/openai-go/v3/packages/param"
	"github.com/openai/openai-go/v3/responses"
	"github.com/openai/openai-go/v3/shared"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/llm"
	"github.com/keel-agents/keel/providers/settings"
)

type inputItem = responses.ResponseInputItemUnionParam

func (p *Provider) params(req providers.Request, opts settings.OpenAI) (params responses.ResponseNewParams, err error) {
	params.Model, params.Store = req.Model, param.NewOpt(false)
	params.Reasoning.Effort = shared.ReasoningEffort(opts.ReasoningEffort)
	params.Reasoning.Summary = shared.ReasoningSummary(opts.ReasoningSummary)
	params.Input.OfInputItemList, err = input(req, p.service.Origin(req.Model))
	if err != nil {
		return params, err
	}
	params.Tools, err = tools(req.Tools, opts)
	if err != nil {
		return params, err
	}
	if system := p.service.System(req); len(system) > 0 {
		params.Instructions = param.NewOpt(strings.Join(system, "\n\n"))
	}
	if !strings.HasPrefix(req.Model, "gpt-4") { // those have no reasoning, and may refuse to include it
		params.Include = []responses.ResponseIncludable{responses.ResponseIncludableReasoningEncryptedContent}
	}
	if schema, ok := llm.ObjectSchema(req.OutputSchema); ok {
		params.Text.Format.OfJSONSchema = &responses.ResponseFormatTextJSONSchemaConfigParam{
			Name: "answer", Schema: schema.Fields(), Strict: param.NewOpt(llm.Strict(req.OutputSchema)),
		}
	}
	if req.Temperature != nil {
		params.Temperature = param.NewOpt(*req.Temperature)
	}
	if req.MaxOutputTokens > 0 {
		params.MaxOutputTokens = param.NewOpt(int64(req.MaxOutputTokens))
	}
	if req.CacheKey != "" {
		params.PromptCacheKey = param.NewOpt(naming.Digest(req.CacheKey))
	}
	return params, nil
}

func tools(specs []events.ToolSpec, opts settings.OpenAI) ([]responses.ToolUnionParam, error) {
	var tools []responses.ToolUnionParam
	for _, tool := range specs {
		schema, err := llm.Parameters(tool)
		if err != nil {
			return nil, err
		}
		tools = append(tools, responses.ToolUnionParam{OfFunction: &responses.FunctionToolParam{
			Name:        tool.Name,
			Description: param.NewOpt(tool.Description),
			Parameters:  schema.Fields(),
			Strict:      param.NewOpt(false), // or every optional argument becomes required
		}})
	}
	if opts.WebSearch {
		tools = append(tools, responses.ToolParamOfWebSearch(responses.WebSearchToolTypeWebSearch))
	}
	return tools, nil
}

func input(req providers.Request, origin llm.Origin) ([]inputItem, error) {
	history, err := llm.History(req.Messages, origin, llm.OpenAIMedia.For(req))
	var items []inputItem
	for _, m := range history {
		switch m.Role {
		case events.RoleUser:
			items = append(items, userItem(m))
		case events.RoleAssistant:
			items = append(items, assistantItems(m, origin)...)
		case events.RoleTool:
			items = append(items, rawItem(llm.Object{
				"type": llm.JSON("function_call_output"), "call_id": llm.JSON(m.CallID), "output": llm.JSON(m.Text),
			}))
		}
	}
	return items, err
}

func rawItem(item llm.Object) inputItem { return param.Override[inputItem](llm.JSON(item)) }

func userItem(m events.Message) inputItem {
	if len(m.Attachments) == 0 {
		return responses.ResponseInputItemParamOfMessage(m.Text, responses.EasyInputMessageRoleUser)
	}
	var parts responses.ResponseInputMessageContentListParam
	if m.Text != "" {
		parts = append(parts, responses.ResponseInputContentParamOfInputText(m.Text))
	}
	for _, a := range m.Attachments {
		var part responses.ResponseInputContentUnionParam
		data := param.NewOpt(llm.DataURL(a))
		if a.MediaType == llm.PDF {
			part.OfInputFile = &responses.ResponseInputFileParam{Filename: param.NewOpt(a.Name), FileData: data}
		} else {
			part.OfInputImage = &responses.ResponseInputImageParam{ImageURL: data, Detail: responses.ResponseInputImageDetailAuto}
		}
		parts = append(parts, part)
	}
	return responses.ResponseInputItemParamOfMessage(parts, responses.EasyInputMessageRoleUser)
}

// assistantItems replays the model's own output in order. Its calls take the ids,
// names and arguments that the message has, which the loop may have changed.
func assistantItems(m events.Message, origin llm.Origin) []inputItem {
	var items []inputItem
	own, ok := llm.LoadState[[]llm.Object](origin, m)
	if !ok && m.Text != "" {
		items = append(items, assistantText(m.Text))
	}
	calls := m.ToolCalls
	for _, item := range own {
		if item.String("type") == "function_call" && len(calls) > 0 {
			item["call_id"], item["name"] = llm.JSON(calls[0].CallID), llm.JSON(calls[0].Name)
			item["arguments"] = llm.JSON(string(calls[0].Arguments))
			calls = calls[1:]
		}
		items = append(items, rawItem(item))
	}
	for _, call := range calls {
		items = append(items, responses.ResponseInputItemParamOfFunctionCall(string(call.Arguments), call.CallID, call.Name))
	}
	if llm.Silent(m) {
		items = append(items, assistantText(llm.NoAnswer))
	}
	return items
}

func assistantText(text string) inputItem {
	item := responses.ResponseInputItemParamOfMessage(text, responses.EasyInputMessageRoleAssistant)
	item.OfMessage.Type = responses.EasyInputMessageTypeMessage // llama.cpp demands it
	return item
}
