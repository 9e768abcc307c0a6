// Package settings reads and checks the options of the providers that use an SDK,
// openai and gemini, and links no SDK itself. It lets a program such as kctl check
// a config without them. A program that calls models needs only those two packages.
//
// Begin with [OfflineOpenAI] and [OfflineGemini].
package settings

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/catalog"
	"github.com/keel-agents/keel/providers/internal/llm"
)

// The vendors' default models.
const (
	OpenAIModel = "gpt-6.2-sol"
	GeminiModel = "gemini-3.8-flash"
)

// The vendors' own endpoints.
const (
	OpenAIURL = "https://api.openai.com/v1"
	GeminiURL = "https://generativelanguage.googleapis.com"
)

// Offline has the methods of a vendor's provider, and makes the same checks. Every
// call to a model fails.
type Offline struct {
	check func(providers.Request) error
}

// OfflineOpenAI returns a provider that checks requests as openai.New's does.
func OfflineOpenAI(endpoint providers.Endpoint) *Offline {
	return offline(llm.NewService("openai", OpenAIURL, endpoint), ParseOpenAI)
}

// OfflineGemini returns a provider that checks requests as gemini.New's does.
func OfflineGemini(endpoint providers.Endpoint) *Offline {
	return offline(llm.NewService("gemini", GeminiURL, endpoint), ParseGemini)
}

func offline[T any](service *llm.Service, parse func(providers.Request) (T, error)) *Offline {
	return &Offline{check: func(req providers.Request) error {
		_, err := parse(req)
		return errors.Join(service.Check(req), err)
	}}
}

var errOffline = errors.New("this provider only checks settings, and calls no model")

// Check implements [providers.Checker].
func (o *Offline) Check(req providers.Request) error { return o.check(req) }

// Generate implements [providers.Provider], and always fails.
func (*Offline) Generate(context.Context, providers.Request) (events.LLMResponse, error) {
	return events.LLMResponse{}, errOffline
}

// GenerateImage implements [providers.ImageGenerator], and always fails.
func (*Offline) GenerateImage(context.Context, string, string) (events.Attachment, error) {
	return events.Attachment{}, errOffline
}

// OpenAI is the options of the openai provider. A zero field is left to the service.
type OpenAI struct {
	ReasoningEffort, ReasoningSummary string
	WebSearch                         bool
	Extra                             map[string]json.RawMessage
}

// ParseOpenAI reads a request's Options, and reports every mistake in them. It
// also refuses the settings that the request's Model is known not to take.
func ParseOpenAI(req providers.Request) (OpenAI, error) {
	var o OpenAI
	var webSearch llm.Toggle
	err := llm.Options{
		"reasoning_effort":  llm.Effort(&o.ReasoningEffort),
		"reasoning_summary": llm.Choice(&o.ReasoningSummary, "auto", "concise", "detailed"),
		"web_search":        llm.Switch(&webSearch),
		"extra":             llm.Extra(&o.Extra),
	}.Parse(req.Options)
	if err != nil {
		return o, err
	}
	o.WebSearch = webSearch == llm.On
	if req.MaxOutputTokens > 0 && req.MaxOutputTokens < leastOpenAIOutput {
		return o, fmt.Errorf("max_output_tokens is %d, and OpenAI takes at least %d", req.MaxOutputTokens, leastOpenAIOutput)
	}
	model, _ := catalog.Lookup(req.Model)
	return o, model.CheckReasoning(o.ReasoningEffort, req.Temperature)
}

const leastOpenAIOutput = 16

// Gemini is the options of the gemini provider. A zero field is left to the service.
type Gemini struct {
	TopK           *int32
	Safety         []SafetySetting
	ThinkingBudget *int32
	ThinkingLevel  string
	Extra          map[string]json.RawMessage
}

// SafetySetting is a harm category and its threshold, spelt as in Gemini's API.
type SafetySetting struct{ Category, Threshold string }

// BeforeGemini3 reports whether a model is known to lack thinking levels, and
// to refuse a schema together with tools.
func BeforeGemini3(model string) bool {
	return strings.Contains(model, "gemini-1.") || strings.Contains(model, "gemini-2.")
}

// ParseGemini reads a request's Options, and reports every mistake in them. It
// also refuses those that the request's Model is known not to take.
func ParseGemini(req providers.Request) (Gemini, error) {
	var o Gemini
	err := llm.Options{
		"top_k":           llm.Count(&o.TopK, 1),
		"safety_settings": o.parseSafety,
		"thinking_budget": llm.Count(&o.ThinkingBudget, -1),
		"thinking_level":  llm.Choice(&o.ThinkingLevel, "MINIMAL", "LOW", "MEDIUM", "HIGH", "XHIGH"),
		"extra":           llm.Extra(&o.Extra),
	}.Parse(req.Options)
	if err != nil {
		return o, err
	}
	hasLevel := o.ThinkingLevel != ""
	switch {
	case hasLevel && o.ThinkingBudget != nil:
		return o, errors.New("options thinking_budget and thinking_level cannot both be set")
	case hasLevel && BeforeGemini3(req.Model):
		return o, fmt.Errorf("option thinking_level: %s takes thinking_budget instead", req.Model)
	}
	model, _ := catalog.Lookup(req.Model)
	return o, model.CheckEffort("thinking_level", o.ThinkingLevel)
}

// parseSafety takes the API's list of {category, threshold}, or a map from one to the other.
func (o *Gemini) parseSafety(value json.RawMessage) error {
	var list []llm.Object
	listErr := json.Unmarshal(value, &list)
	byCategory, isMap := llm.AsObject(value)
	if listErr != nil && !isMap {
		return errors.New("must be a list of {category, threshold}, or a map from category to threshold")
	}
	for _, category := range slices.Sorted(maps.Keys(byCategory)) {
		list = append(list, llm.Object{"category": llm.JSON(category), "threshold": byCategory[category]})
	}
	const prefix = "HARM_CATEGORY_"
	for _, entry := range list {
		if category := strings.ToUpper(entry.String("category")); category != "" {
			entry["category"] = llm.JSON(strings.TrimPrefix(category, prefix))
		}
		var setting SafetySetting
		err := llm.Options{
			"category":  llm.Choice(&setting.Category, "HARASSMENT", "HATE_SPEECH", "SEXUALLY_EXPLICIT", "DANGEROUS_CONTENT", "CIVIC_INTEGRITY", "JAILBREAK"),
			"threshold": llm.Choice(&setting.Threshold, "BLOCK_LOW_AND_ABOVE", "BLOCK_MEDIUM_AND_ABOVE", "BLOCK_ONLY_HIGH", "BLOCK_NONE", "OFF"),
		}.Parse(llm.JSON(entry))
		if err != nil {
			return err
		}
		if setting.Category == "" || setting.Threshold == "" {
			return errors.New("each setting needs a category and a threshold")
		}
		setting.Category = prefix + setting.Category
		o.Safety = append(o.Safety, setting)
	}
	return nil
}
