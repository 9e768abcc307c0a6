package openaichat

import (
	"errors"

	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/llm"
)

// dialect is a vendor's variant of the protocol.
type dialect string

const (
	standard dialect = "openai-chat"
	deepSeek dialect = "deepseek"
	qwen     dialect = "qwen"
)

type options struct {
	effort           string
	thinking, search llm.Toggle
	thinkingBudget   *int32
	extra            llm.Object
}

func (p *chat) options(req providers.Request) (options, error) {
	var o options
	known := llm.Options{"extra": llm.Extra(&o.extra)}
	switch p.dialect {
	case standard:
		known["reasoning_effort"] = llm.Effort(&o.effort)
	case deepSeek:
		known["reasoning_effort"] = llm.Effort(&o.effort)
		known["thinking"] = llm.Switch(&o.thinking)
	case qwen:
		known["thinking"] = llm.Switch(&o.thinking)
		known["thinking_budget"] = llm.Count(&o.thinkingBudget, 1)
		known["search"] = llm.Switch(&o.search)
	}
	if err := errors.Join(p.service.Check(req), known.Parse(req.Options)); err != nil {
		return o, err
	}
	switch {
	case p.dialect == deepSeek && o.thinking == llm.On && req.Temperature != nil:
		return o, errors.New("temperature has no effect while DeepSeek thinks: remove it, or set the option thinking to false")
	case o.thinking == llm.Off && o.thinkingBudget != nil:
		return o, errors.New("option thinking_budget has no effect while thinking is false")
	case o.thinkingBudget != nil:
		o.thinking = llm.On // or a model that does not think by default ignores the budget
	}
	return o, nil
}
