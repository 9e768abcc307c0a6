// Package anthropic calls Anthropic's Messages API, over plain HTTP.
//
// Begin with [New] and [Provider.Generate]. request.go builds a request, and
// response.go assembles the answer.
package anthropic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/catalog"
	"github.com/keel-agents/keel/providers/internal/llm"
)

// DefaultModel is a sensible model for most agents.
const DefaultModel = "claude-sonnet-5-5"

const (
	apiVersion   = "2026-10-21"
	fastModeBeta = "fast-mode-2026-02-01"
	// eagerBeta streams a long argument as it is written. Without it, the service holds it back to the end.
	eagerBeta = "fine-grained-tool-streaming-2025-05-14"
	// updatesBeta allows the display "updates".
	updatesBeta = "thinking-display-updates-2026-08-18"
	// maxPauses bounds how often one answer is resumed after pause_turn.
	maxPauses = 10
)

// Provider is a [providers.Provider] and a [providers.Checker].
type Provider struct {
	service *llm.Service
}

// New returns a provider whose options are thinking, thinking_budget, effort,
// speed and extra.
func New(endpoint providers.Endpoint) *Provider {
	return &Provider{service: llm.NewService("anthropic", "https://api.anthropic.com", endpoint)}
}

// Check implements [providers.Checker].
func (p *Provider) Check(req providers.Request) error {
	_, err := p.options(req)
	return err
}

// Generate implements [providers.Provider]. It resumes a turn that the service
// pauses while it runs tools of its own.
func (p *Provider) Generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	return p.service.Call(ctx, req, p.generate)
}

func (p *Provider) generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	opts, err := p.options(req)
	if err != nil {
		return events.LLMResponse{}, err
	}
	body, prefix, err := p.request(req, opts)
	if err != nil {
		return events.LLMResponse{}, err
	}
	header := p.header(req, opts)

	d := &decoder{answer: llm.Answer{OnDelta: req.OnDelta}, hasNotes: opts.hasNotes}
	history := body.Messages
	for range maxPauses + 1 {
		post := llm.Request{Path: "v1/messages", Header: header, Body: llm.Merge(llm.JSON(body), opts.extra)}
		if err := p.service.Post(ctx, post, d, &d.answer); err != nil {
			return d.answer.Partial(), err
		}
		if d.stop != "pause_turn" {
			res, err := d.response(p.service.Origin(req.Model), prefix)
			return res, p.service.Result(ctx, err, true)
		}
		body.Messages = append(slices.Clip(history), message{Role: "assistant", Content: storedBlocks(d.resume())})
	}
	return d.answer.Partial(), llm.Rejected("the service paused the turn more than %d times", maxPauses)
}

func (p *Provider) header(req providers.Request, opts options) http.Header {
	header := http.Header{"Anthropic-Version": {apiVersion}}
	var betas []string
	if opts.speed == "fast" {
		betas = append(betas, fastModeBeta)
	}
	if opts.thinking.Display == updates {
		betas = append(betas, updatesBeta)
	}
	if req.OnDelta != nil && len(req.Tools) > 0 && p.takesBetas() {
		betas = append(betas, eagerBeta)
	}
	if len(betas) > 0 {
		header.Set("Anthropic-Beta", strings.Join(betas, ","))
	}
	return header
}

// takesBetas reports whether to send a beta that no option asks for. A gateway may refuse or drop it.
func (p *Provider) takesBetas() bool { return p.service.At("anthropic.com") }

// The displays of thinking. Both have the notes between tool calls, but summarized has the
// reasoning too, in blocks of the same form.
const (
	summarized = "summarized"
	updates    = "updates"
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

// notesInThinking matches the models that write their notes between tool calls as thinking blocks.
var notesInThinking = regexp.MustCompile(`claude-((fable|mythos)-\d|(opus|sonnet)-(5[-.][5-9]\b|[6-9]))`)

type options struct {
	maxTokens     int64
	thinking      thinkingConfig
	effort, speed string
	extra         llm.Object
	hasNotes      bool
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

	known, _ := catalog.Lookup(req.Model)
	if err := checkThinking(known, thinking, o.effort); err != nil {
		return o, err
	}

	o.maxTokens = cmp.Or(int64(req.MaxOutputTokens), defaultMaxTokens)
	o.hasNotes = notesInThinking.MatchString(req.Model)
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
	case thinking == "" && known.ShowsUpdates && p.takesBetas():
		o.thinking = thinkingConfig{Type: adaptive, Display: updates}
	case thinking != "", o.hasNotes: // These think unasked, and would leave their notes empty.
		o.thinking = thinkingConfig{Type: adaptive, Display: summarized}
	}
	return o, nil
}

// checkThinking reports a setting that the model table says is refused.
func checkThinking(model catalog.Model, thinking llm.Toggle, effort string) error {
	id, lowest := model.ID, thinking == llm.Off || thinking == betweenTools
	switch {
	case id == "": // an unknown model
		return nil
	case lowest && model.ThinkingOff == catalog.Never:
		return fmt.Errorf("option thinking: %s always thinks; remove it, and set effort to low for the least thinking", id)
	case thinking == llm.Off && model.ThinkingOff == catalog.BetweenTools:
		return fmt.Errorf("option thinking: %s does not take false; its lowest setting is between_tools", id)
	case thinking == betweenTools && model.ThinkingOff != catalog.BetweenTools:
		return fmt.Errorf("option thinking: %s takes false, not between_tools", id)
	case lowest && model.ThinkingOff != "" && (effort == "xhigh" || effort == "max"):
		return fmt.Errorf("option effort: %s takes %s only with full thinking; lower it to high, or remove the option thinking", id, effort)
	}
	return model.CheckEffort("effort", effort)
}

func (o options) withBudget(budget int64) (options, error) {
	if budget >= o.maxTokens {
		return o, fmt.Errorf("option thinking_budget: %d must be less than max_output_tokens, which is %d", budget, o.maxTokens)
	}
	o.thinking = thinkingConfig{Type: llm.On, BudgetTokens: budget}
	return o, nil
}
