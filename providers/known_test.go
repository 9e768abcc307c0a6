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
		"claude-opus-5-6", "claude-sonnet-5-6", "claude-opus-4-7", "claude-opus-4-8", "gpt-5.4", "gpt-5.5", "gpt-5.6-sol", "gemini-3.5-flash", "gemini-3.6-flash", "gemini-3.7-flash",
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

func TestAModelThatTheTableLacksGetsImages(t *testing.T) {
	registry := providers.NewRegistry()
	require.NoError(t, registry.AddService(providers.Service{Name: "p", Provider: openaichat.New(providers.Endpoint{})}))
	for id, want := range map[string]*bool{
		"claude-opus-9": new(true), "us.anthropic.claude-opus-4-8": new(true), "openai/gpt-7": new(true), "gemini-4-argon": new(true),
		"qwen-plus": new(false), "gpt-oss-20b": nil, "llava": nil,
	} {
		spec, err := registry.Resolve("p/" + id)
		require.NoError(t, err)
		assert.Equal(t, want, spec.Vision, id)
		assert.Equal(t, want == nil, spec.TryImages, id)
	}
}

func TestARetiredModelKeepsItsFiguresWhereItIsStillServed(t *testing.T) {
	registry := providers.NewRegistry()
	require.NoError(t, registry.AddService(providers.Service{Name: "cloud", Provider: openaichat.New(providers.Endpoint{})}))
	for id, window := range map[string]int{"claude-sonnet-4-5-20250929": 200_000, "gpt-5-mini": 272_000} {
		_, current := providers.Known(id)
		assert.False(t, current, id)
		spec, err := registry.Resolve("cloud/" + id)
		require.NoError(t, err)
		assert.Equal(t, window, spec.ContextWindow, id)
		assert.NotNil(t, spec.Price, id)
	}
}
