package anthropic

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strconv"

	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/llm"
)

const (
	adaptive     llm.Toggle = "adaptive"
	betweenTools llm.Toggle = "between_tools"

	leastBudget   = 1024
	defaultBudget = 8192
	// defaultMaxTokens is within the limit of every model from Claude 4 on.
	defaultMaxTokens = 32000
)

// generation is a model's version times ten, or 0 if its name does not say.
type generation int

var versionInName = regexp.MustCompile(`claude-(?:[a-z]+-)?(\d)(?:[-.](\d)\b)?`)

func generationOf(model string) generation {
	match := versionInName.FindStringSubmatch(model)
	if match == nil {
		return 0
	}
	n, _ := strconv.Atoi(match[1] + cmp.Or(match[2], "0"))
	return generation(n)
}

func (g generation) needsBudget() bool   { return g != 0 && g <= 45 }
func (g generation) refusesBudget() bool { return g >= 47 }
func (g generation) takesSchema() bool   { return g == 0 || g >= 45 }
func (g generation) bindsThinking() bool { return g == 0 || g >= 51 }

type options struct {
	maxTokens     int64
	thinking      thinkingConfig
	effort, speed string
	extra         llm.Object
}

func (p *Provider) options(req providers.Request) (options, error) {
	var o options
	var thinking llm.Toggle
	var budget *int32
	err := llm.Options{
		"thinking":        llm.Switch(&thinking, string(adaptive), string(betweenTools)),
		"thinking_budget": llm.Count(&budget, leastBudget),
		"effort":          llm.Choice(&o.effort, "low", "medium", "high", "xhigh", "max"),
		"speed":           llm.Choice(&o.speed, "standard", "fast"),
		"extra":           llm.Extra(&o.extra),
	}.Parse(req.Options)
	if req.Temperature != nil {
		err = errors.Join(err, errors.New("temperature is not part of Anthropic's API: remove it"))
	}
	if err := errors.Join(p.service.Check(req), err); err != nil {
		return o, err
	}

	o.maxTokens = cmp.Or(int64(req.MaxOutputTokens), defaultMaxTokens)
	model := generationOf(req.Model)
	switch {
	case budget != nil && thinking != "" && thinking != llm.On:
		return o, fmt.Errorf("option thinking_budget has no effect while thinking is %s", thinking)
	case budget != nil && model.refusesBudget():
		return o, fmt.Errorf("option thinking_budget: %s takes effort instead", req.Model)
	case (thinking == adaptive || thinking == betweenTools) && model.needsBudget():
		return o, fmt.Errorf("option thinking: %s takes true or a thinking_budget, not %s", req.Model, thinking)
	case budget != nil:
		if req.MaxOutputTokens == 0 {
			o.maxTokens = max(o.maxTokens, int64(*budget)+defaultBudget)
		}
		return o.withBudget(int64(*budget))
	case thinking == llm.On && model.needsBudget():
		return o.withBudget(max(min(defaultBudget, o.maxTokens/2), leastBudget))
	case thinking == llm.Off, thinking == betweenTools:
		o.thinking = thinkingConfig{Type: thinking}
	case thinking != "":
		o.thinking = thinkingConfig{Type: adaptive, Display: "summarized"}
	}
	return o, nil
}

func (o options) withBudget(budget int64) (options, error) {
	if budget >= o.maxTokens {
		return o, fmt.Errorf("option thinking_budget: %d must be less than max_output_tokens, which is %d", budget, o.maxTokens)
	}
	o.thinking = thinkingConfig{Type: llm.On, BudgetTokens: budget}
	return o, nil
}
