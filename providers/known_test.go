package providers_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/anthropic"
	"github.com/keel-agents/keel/providers/gemini"
	"github.com/keel-agents/keel/providers/openai"
	"github.com/keel-agents/keel/providers/openaichat"
)

func TestKnown(t *testing.T) {
	for _, id := range []string{
		anthropic.DefaultModel, openai.DefaultModel, gemini.DefaultModel, openaichat.DeepSeekModel, openaichat.QwenModel,
		"claude-haiku-4-5-20251001", "gpt-4o-mini-2024-07-18",
	} {
		spec, ok := providers.Known(id)
		require.True(t, ok, id)
		assert.Equal(t, id, spec.ID)
		assert.Greater(t, spec.ContextWindow, spec.MaxOutputTokens)
		assert.Greater(t, spec.Price.Input, spec.Price.Cached)
	}
	for _, id := range []string{"claude-sonnet-5-9", "gpt-4o-2024-05-13", "qwen-plus-2025-01-25"} {
		_, ok := providers.Known(id)
		assert.False(t, ok, "%s inherits the figures of another model", id)
	}
}
