package main

import (
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers/internal/catalog"
)

func TestUpdate(t *testing.T) {
	const figures = `"tool_call":true,"modalities":{"input":["text","image"]},"limit":{"context":900,"input":800,"output":100},"cost":{"input":1,"output":2,"cache_read":0.1}`
	source := `{"google":{},"deepseek":{},"alibaba":{},
		"anthropic":{"models":{"claude-opus-7":{"status":"deprecated",` + figures + `}}},
		"openai":{"models":{
			"gpt-9":{"release_date":"2030-02-01","reasoning_options":[{"type":"effort","values":["low"]}],` + figures + `},
			"gpt-9-2030-02-01":{"release_date":"2030-02-01",` + figures + `},
			"gpt-8":{"release_date":"2029-01-01",` + figures + `}}}}`
	old := catalog.Table{Checked: "2030-01-01", Models: []catalog.Model{
		{ID: "claude-opus-7", ThinkingOff: catalog.Never}, {ID: "gpt-8", Retires: "2030-02-02"}, {ID: "unlisted", Window: 5},
	}, Retired: []catalog.Model{{ID: "gpt-6", Retires: "2029-02-28"}, {ID: "gpt-7", Retires: "2029-03-02"}}}
	now := time.Date(2030, time.March, 1, 0, 0, 0, 0, time.UTC)
	var report strings.Builder
	table, err := update(old, []byte(source), now, &report)
	require.NoError(t, err)
	price := events.Price{Input: 1, Output: 2, Cached: 0.1}
	assert.Equal(t, catalog.Table{Checked: "2030-03-01", Models: []catalog.Model{
		{ID: "claude-opus-7", Window: 800, Output: 100, Vision: true, Price: price, ThinkingOff: catalog.Never},
		{ID: "gpt-9", Window: 800, Output: 100, Vision: true, Price: price, Efforts: []string{"low"}},
		{ID: "unlisted", Window: 5},
	}, Retired: []catalog.Model{old.Retired[1], old.Models[1]}}, table)
	assert.Regexp(t, `(?s)claude-opus-7: deprecated.*gpt-8: retired.*unlisted: not in.*gpt-9: added`, report.String())

	_, err = update(old, []byte(strings.ReplaceAll(source, "limit", "bounds")), now, io.Discard)
	assert.ErrorContains(t, err, "format may have changed")
}
