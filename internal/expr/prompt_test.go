package expr

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func renderPrompt(source string) string {
	state := `{"name":"Ada {{ session }}","id":1234567890123456789,"cart":{"b":1,"a":"<"},"none":null}`
	started := time.Date(2026, 3, 1, 0, 30, 0, 0, time.FixedZone("", 3600))
	return ParsePrompt(source, true).Render([]byte(state), nil, "s-1", started)
}

func TestAPromptIsFilledIn(t *testing.T) {
	for source, want := range map[string]string{
		"{{ state.name }} in {{session}} on {{ run.started }}.": "Ada {{ session }} in s-1 on 2026-02-28.",
		`{"id":{{ state.id }}} {{ state.cart }}`:                `{"id":1234567890123456789} {"a":"<","b":1}`,
		"Dear {{name}}, {{ unclosed {{ session }}":              "Dear {{name}}, {{ unclosed s-1",
		"[{{ state.tier }}{{ state.a.b }}{{ state.none }}]":     "[]",
		`{{ state.?tier.orValue("free") }}{{ state.?tier }}`:    "free",
		`{{ "{{" }} state.name }}`:                              "{{ state.name }}",
		"{{ size(state) }}":                                     "4",
	} {
		assert.Equal(t, want, renderPrompt(source))
	}
	assert.Contains(t, renderPrompt("{{ state }}"), `"id":1234567890123456789`)
}

func TestOtherBracesInAPromptAreText(t *testing.T) {
	for _, source := range []string{
		"", "{{", "}} {{}} {{ }}", `{"a":{"state":{"b":1}}}`, `{{"state": "CA"}}`, `{{ "state" }}`, "{{ 1 + 2 }} {{ true }}", "{{name}} {{date}} {{{raw}}}",
		"{{city}}, {{state}}", "{{#state}}{{.}}{{/state}}", "{{ state.name | upper }}", "{{ session.user }} {{ run.id }} {{ run }}",
		"{{ .state }}x{{ .Values.state }}", "${{ secrets.TOKEN }}", "{{ user.state }}",
	} {
		assert.Equal(t, source, renderPrompt(source))
	}
}

func TestAValueInAPromptIsBounded(t *testing.T) {
	got := ParsePrompt("{{ state.a }}", true).Render([]byte(`{"a":"`+strings.Repeat("x", 1<<20)+`"}`), nil, "", time.Time{})
	assert.InDelta(t, maxPromptValueBytes, len(got), 200)
}
