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
		anthropic.DefaultModel, openai.DefaultModel, gemini.DefaultModel, openaichat.DeepSeekModel, "claude-haiku-4-5-20251001",
	} {
		spec, ok := providers.Known(id)
		require.True(t, ok, id)
		assert.Equal(t, id, spec.ID)
		assert.Greater(t, spec.ContextWindow, spec.MaxOutputTokens)
		assert.Greater(t, spec.Price.Input, spec.Price.Cached)
	}
	_, ok := providers.Known("claude-sonnet-5-9")
	assert.False(t, ok, "a later model does not inherit a price")
}
