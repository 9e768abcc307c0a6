package anthropic

import (
	"encoding/base64"
	"slices"

	sdk "github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/anthropics/anthropic-sdk-go/v2/packages/param"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/wire"
)

type contentBlock = sdk.ContentBlockParamUnion

// params also returns the digest of all that comes before the answer.
func (p *Provider) params(req providers.Request, opts options) (params sdk.MessageNewParams, prefix string, err error) {
	params = sdk.MessageNewParams{
		Model:        req.Model,
		MaxTokens:    opts.maxTokens,
		Thinking:     opts.thinking,
		Speed:        opts.speed,
		OutputConfig: sdk.OutputConfigParam{Effort: opts.effort},
		CacheControl: sdk.NewCacheControlEphemeralParam(),
	}
	if generationOf(req.Model).takesSchema() {
		params.OutputConfig.Format = outputFormat(req.OutputSchema)
	}
	for _, part := range p.service.System(req) {
		params.System = append(params.System, sdk.TextBlockParam{Text: part})
	}
	if n := len(params.System); n > 0 {
		// The request's own mark follows the conversation. Sessions share this one.
		params.System[n-1].CacheControl = sdk.NewCacheControlEphemeralParam()
	}
	for _, tool := range req.Tools {
		schema, err := wire.Parameters(tool)
		if err != nil {
			return params, "", err
		}
		params.Tools = append(params.Tools, sdk.ToolUnionParam{OfTool: &sdk.ToolParam{
			Name:        tool.Name,
			Description: sdk.String(tool.Description),
			InputSchema: param.Override[sdk.ToolInputSchemaParam](wire.JSON(schema)),
		}})
	}

	origin, binds := p.service.Origin(req.Model), generationOf(req.Model).bindsThinking()
	history, err := wire.History(req.Messages, origin, wire.IsImageOrPDF)
	prefix = naming.Digest(string(wire.JSON(params.System)), string(wire.JSON(params.Tools)), string(wire.JSON(opts.extra)))
	for _, m := range history {
		var blocks []contentBlock
		switch m.Role {
		case events.RoleUser:
			blocks = userBlocks(m)
		case events.RoleTool:
			blocks = []contentBlock{sdk.NewToolResultBlock(m.CallID, m.Text, m.Failed)}
		case events.RoleAssistant:
			own, _ := wire.Unseal[state](origin, m)
			if binds && own.Prefix != prefix {
				own.Blocks = slices.DeleteFunc(own.Blocks, isThinking)
			}
			blocks = assistantBlocks(m, own.Blocks)
		}
		prefix = naming.Digest(prefix, string(wire.JSON(blocks)))
		switch last := len(params.Messages) - 1; {
		case m.Role == events.RoleAssistant:
			params.Messages = append(params.Messages, sdk.NewAssistantMessage(blocks...))
		case last >= 0 && params.Messages[last].OfUser != nil:
			user := params.Messages[last].OfUser
			user.Content = append(user.Content, blocks...)
		default:
			params.Messages = append(params.Messages, sdk.NewUserMessage(blocks...))
		}
	}
	return params, prefix, err
}

func userBlocks(m events.Message) []contentBlock {
	var blocks []contentBlock
	for _, a := range m.Attachments {
		if data := base64.StdEncoding.EncodeToString(a.Data); a.MediaType == wire.PDF {
			blocks = append(blocks, sdk.NewDocumentBlock(sdk.Base64PDFSourceParam{Data: data}))
		} else {
			blocks = append(blocks, sdk.NewImageBlockBase64(a.MediaType, data))
		}
	}
	if m.Text != "" {
		blocks = append(blocks, sdk.NewTextBlock(m.Text))
	}
	return blocks
}

// assistantBlocks replays the model's own blocks in order, with the message's
// calls in the places of the ones that it made.
func assistantBlocks(m events.Message, own []wire.Object) []contentBlock {
	var blocks []contentBlock
	if len(own) == 0 && !wire.Blank(m.Text) {
		blocks = append(blocks, sdk.NewTextBlock(m.Text))
	}
	calls := m.ToolCalls
	for _, block := range own {
		if block.String("type") == "tool_use" && len(calls) > 0 {
			block["id"], block["name"], block["input"] = wire.JSON(calls[0].CallID), wire.JSON(calls[0].Name), calls[0].Arguments
			calls = calls[1:]
		}
	}
	blocks = append(blocks, rawBlocks(own)...)
	for _, call := range calls {
		blocks = append(blocks, sdk.NewToolUseBlock(call.CallID, call.Arguments, call.Name))
	}
	if wire.Silent(m) {
		blocks = append(blocks, sdk.NewTextBlock(wire.NoAnswer))
	}
	return blocks
}

func rawBlocks(objects []wire.Object) []contentBlock {
	var blocks []contentBlock
	for _, block := range objects {
		if block.String("type") != "text" || !wire.Blank(block.String("text")) {
			blocks = append(blocks, param.Override[contentBlock](wire.JSON(block)))
		}
	}
	return blocks
}
