package gemini

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/genai"

	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/internal/llm"
)

type options struct {
	topK     *int32
	safety   []*genai.SafetySetting
	thinking genai.ThinkingConfig
	extra    llm.Object
}

// beforeGemini3 reports whether a model is known to lack thinking levels, and
// to refuse a schema together with tools.
func beforeGemini3(model string) bool {
	return strings.Contains(model, "gemini-1.") || strings.Contains(model, "gemini-2.")
}

func (p *Provider) options(req providers.Request) (options, error) {
	var o options
	err := llm.Options{
		"top_k":           llm.Count(&o.topK, 1),
		"safety_settings": o.parseSafety,
		"thinking_budget": llm.Count(&o.thinking.ThinkingBudget, -1),
		"thinking_level":  llm.Choice(&o.thinking.ThinkingLevel, "MINIMAL", "LOW", "MEDIUM", "HIGH", "XHIGH"),
		"extra":           llm.Extra(&o.extra),
	}.Parse(req.Options)
	if err := errors.Join(p.service.Check(req), err); err != nil {
		return o, err
	}
	budget, hasLevel := o.thinking.ThinkingBudget, o.thinking.ThinkingLevel != ""
	switch {
	case hasLevel && budget != nil:
		return o, errors.New("options thinking_budget and thinking_level cannot both be set")
	case hasLevel && beforeGemini3(req.Model):
		return o, fmt.Errorf("option thinking_level: %s takes thinking_budget instead", req.Model)
	}
	o.thinking.IncludeThoughts = hasLevel || budget != nil && *budget != 0
	return o, nil
}

// parseSafety takes the API's list of {category, threshold}, or a map from one to the other.
func (o *options) parseSafety(value json.RawMessage) error {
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
		var setting genai.SafetySetting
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
		o.safety = append(o.safety, &setting)
	}
	return nil
}
