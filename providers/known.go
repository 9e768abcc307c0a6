package providers

import (
	"regexp"

	"github.com/keel-agents/keel/events"
)

var (
	// snapshotDate ends the id of a model's dated version.
	snapshotDate = regexp.MustCompile(`-\d{4}-?\d{2}-?\d{2}$`)
	// ownFigures matches the dated versions that may differ from their model.
	ownFigures = regexp.MustCompile(`^(qwen|gpt-4o-2024-05-13)`)
)

// Known returns the ID, ContextWindow, MaxOutputTokens, Vision and Price of a
// well-known model. docs/providers.md gives the sources, and what a price omits.
func Known(id string) (events.ModelSpec, bool) {
	spec := func(window, output int, vision bool, price events.Price) (events.ModelSpec, bool) {
		return events.ModelSpec{ID: id, ContextWindow: window, MaxOutputTokens: output, Vision: &vision, Price: &price}, true
	}
	model := id
	if !ownFigures.MatchString(id) {
		model = snapshotDate.ReplaceAllString(id, "")
	}
	switch model {
	case "claude-fable-5-2":
		return spec(1_000_000, 128_000, true, events.Price{Input: 8, Output: 40, Cached: 0.2})
	case "claude-fable-5-1":
		return spec(1_000_000, 128_000, true, events.Price{Input: 10, Output: 50, Cached: 0.25, CacheWrite: 12.5})
	case "claude-opus-5-5":
		return spec(1_000_000, 128_000, true, events.Price{Input: 4, Output: 20, Cached: 0.2, CacheWrite: 5})
	case "claude-opus-5":
		return spec(1_000_000, 128_000, true, events.Price{Input: 5, Output: 25, Cached: 0.5, CacheWrite: 6.25})
	case "claude-sonnet-5-5":
		return spec(1_000_000, 128_000, true, events.Price{Input: 2, Output: 10, Cached: 0.1, CacheWrite: 2.5})
	case "claude-sonnet-5":
		return spec(1_000_000, 128_000, true, events.Price{Input: 2, Output: 10, Cached: 0.2, CacheWrite: 2.5})
	case "claude-haiku-5-5":
		return spec(1_000_000, 128_000, true, events.Price{Input: 0.1, Output: 0.5, Cached: 0.01, CacheWrite: 0.125})
	case "claude-haiku-4-5":
		return spec(200_000, 64_000, true, events.Price{Input: 1, Output: 5, Cached: 0.1, CacheWrite: 1.25})
	case "claude-opus-4-6":
		return spec(1_000_000, 128_000, true, events.Price{Input: 5, Output: 25, Cached: 0.5, CacheWrite: 6.25})
	case "claude-opus-4-5":
		return spec(200_000, 64_000, true, events.Price{Input: 5, Output: 25, Cached: 0.5, CacheWrite: 6.25})
	case "claude-sonnet-4-6":
		return spec(1_000_000, 128_000, true, events.Price{Input: 3, Output: 15, Cached: 0.3, CacheWrite: 3.75})
	case "claude-sonnet-4-5":
		return spec(200_000, 64_000, true, events.Price{Input: 3, Output: 15, Cached: 0.3, CacheWrite: 3.75})

	case "gpt-6.2-astra":
		return spec(1_050_000, 128_000, true, events.Price{Input: 8, Output: 40, Cached: 0.4, CacheWrite: 10})
	case "gpt-6.2-sol":
		return spec(1_050_000, 128_000, true, events.Price{Input: 2, Output: 10, Cached: 0.1, CacheWrite: 2.5})
	case "gpt-6.1-sol":
		return spec(1_050_000, 128_000, true, events.Price{Input: 2, Output: 10, Cached: 0.1})
	case "gpt-6.1-terra":
		return spec(1_050_000, 128_000, true, events.Price{Input: 1, Output: 5, Cached: 0.05, CacheWrite: 1.25})
	case "gpt-6-astra":
		return spec(1_050_000, 128_000, true, events.Price{Input: 10, Output: 50, Cached: 1})
	case "gpt-6-sol":
		return spec(1_050_000, 128_000, true, events.Price{Input: 2, Output: 10, Cached: 0.2, CacheWrite: 2.5})
	case "gpt-6-luna":
		return spec(1_050_000, 128_000, true, events.Price{Input: 0.1, Output: 0.5, Cached: 0.01, CacheWrite: 0.125})
	case "gpt-5":
		return spec(272_000, 128_000, true, events.Price{Input: 1.25, Output: 10, Cached: 0.125})
	case "gpt-5-mini":
		return spec(272_000, 128_000, true, events.Price{Input: 0.25, Output: 2, Cached: 0.025})
	case "gpt-5-nano":
		return spec(272_000, 128_000, true, events.Price{Input: 0.05, Output: 0.4, Cached: 0.005})
	case "gpt-4.1":
		return spec(1_047_576, 32_768, true, events.Price{Input: 2, Output: 8, Cached: 0.5})
	case "gpt-4.1-mini":
		return spec(1_047_576, 32_768, true, events.Price{Input: 0.4, Output: 1.6, Cached: 0.1})
	case "gpt-4o":
		return spec(128_000, 16_384, true, events.Price{Input: 2.5, Output: 10, Cached: 1.25})
	case "gpt-4o-mini":
		return spec(128_000, 16_384, true, events.Price{Input: 0.15, Output: 0.6, Cached: 0.075})

	case "gemini-3.8-flash":
		return spec(1_048_576, 65_536, true, events.Price{Input: 1.5, Output: 7.5, Cached: 0.15})
	case "gemini-2.5-pro":
		return spec(1_048_576, 65_536, true, events.Price{Input: 1.25, Output: 10, Cached: 0.125})
	case "gemini-2.5-flash":
		return spec(1_048_576, 65_536, true, events.Price{Input: 0.3, Output: 2.5, Cached: 0.03})

	case "deepseek-flash", "deepseek-v4-flash":
		return spec(1_000_000, 384_000, true, events.Price{Input: 0.3, Output: 1.2, Cached: 0.006})
	case "deepseek-v4-pro":
		return spec(1_000_000, 384_000, false, events.Price{Input: 1.32, Output: 3.96, Cached: 0.044})

	case "qwen-plus":
		return spec(1_000_000, 32_768, false, events.Price{Input: 0.4, Output: 1.2, Cached: 0.08, CacheWrite: 0.5})
	case "qwen-flash":
		return spec(1_000_000, 32_768, false, events.Price{Input: 0.05, Output: 0.4, Cached: 0.01, CacheWrite: 0.063})
	}
	return events.ModelSpec{}, false
}
