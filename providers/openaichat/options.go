package openaichat

import (
	"errors"

	"github.com/openai/openai-go/v3/shared"

	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/wire"
)

// dialect is a vendor's variant of the protocol.
type dialect string

const (
	standard dialect = "openai-chat"
	deepSeek dialect = "deepseek"
	qwen     dialect = "qwen"
)

type options struct {
	effort           shared.ReasoningEffort
	thinking, search wire.Toggle
	thinkingBudget   *int32
	extra            wire.Object
}

func (p *chat) options(req providers.Request) (options, error) {
	var o options
	known := wire.Options{"extra": wire.Extra(&o.extra)}
	switch p.dialect {
	case standard:
		known["reasoning_effort"] = wire.Effort(&o.effort)
	case deepSeek:
		known["reasoning_effort"] = wire.Effort(&o.effort)
		known["thinking"] = wire.Switch(&o.thinking)
	case qwen:
		known["thinking"] = wire.Switch(&o.thinking)
		known["thinking_budget"] = wire.Count(&o.thinkingBudget, 1)
		known["search"] = wire.Switch(&o.search)
	}
	if err := errors.Join(p.service.Check(req), known.Parse(req.Options)); err != nil {
		return o, err
	}
	switch {
	case p.dialect == deepSeek && o.thinking == wire.On && req.Temperature != nil:
		return o, errors.New("temperature has no effect while DeepSeek thinks: remove it, or set the option thinking to false")
	case o.thinking == wire.Off && o.thinkingBudget != nil:
		return o, errors.New("option thinking_budget has no effect while thinking is false")
	case o.thinkingBudget != nil:
		o.thinking = wire.On // or a model that does not think by default ignores the budget
	}
	return o, nil
}

// vendorFields returns the options that OpenAI's own protocol has no field for.
func (o options) vendorFields(d dialect) wire.Object {
	fields := wire.Object{}
	switch {
	case o.thinking == "":
	case d == deepSeek:
		fields["thinking"] = wire.JSON(map[string]wire.Toggle{"type": o.thinking})
	default:
		fields["enable_thinking"] = wire.JSON(o.thinking == wire.On)
	}
	if o.thinkingBudget != nil {
		fields["thinking_budget"] = wire.JSON(o.thinkingBudget)
	}
	if o.search != "" {
		fields["enable_search"] = wire.JSON(o.search == wire.On)
	}
	return fields
}
