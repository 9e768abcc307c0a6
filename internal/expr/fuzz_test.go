package expr

import (
	"encoding/json"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"
)

// Whatever a template renders to as JSON is JSON, and no value can change what is around it.
func FuzzTemplate(f *testing.F) {
	f.Add("order-{{ args.id }}/{{ [args.n, null, {1: b'x'} ] }}", "{{ args.id }}")
	f.Add(`{"a": ["{{ value }}", 1e400, {"{{ key }}": "x {{ args.?no }}"}], "b": "\"{{ 1.0/0.0 }}"}`, `","c":"`)
	f.Add("{{ value.split('').map(c, duration('1s')) }}", "}}")
	f.Fuzz(func(t *testing.T, source, value string) {
		if !utf8.ValidString(source) || !utf8.ValidString(value) {
			return
		}
		scope := Vars{"args": vars["args"], "value": String(value)}
		if template, err := ParseTemplate(source, "args", "value"); err == nil {
			rendered, err := template.JSON(scope)
			require.True(t, err != nil || json.Valid(rendered), "%s", rendered)
		}
		if document, err := ParseDocument(json.RawMessage(source), "args", "value"); err == nil {
			rendered, err := document.Render(scope)
			require.True(t, err != nil || json.Valid(rendered), "%s", rendered)
		}
		if strings.Contains(source+"{", "{{") {
			return
		}
		around := String(source + "{{ value }}" + source)
		document, err := ParseDocument(json.RawMessage(`{`+string(around)+`:[`+string(around)+`]}`), "value")
		require.NoError(t, err)
		rendered, err := document.Render(scope)
		require.NoError(t, err)
		var got map[string][]string
		require.NoError(t, json.Unmarshal(rendered, &got))
		require.Equal(t, map[string][]string{source + "{{ value }}" + source: {source + value + source}}, got)
	})
}
