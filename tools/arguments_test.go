package tools_test

import (
	"context"
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/tools"
)

func TestAnAnyRoundsNoWholeNumber(t *testing.T) {
	type inner struct{ Value any }
	type arguments struct {
		inner
		Fields map[string]any
		Items  []*inner
		Typed  json.Number
	}
	var got arguments
	tool := tools.Func("take", "", func(_ context.Context, _ tools.Call, in arguments) (string, error) {
		got = in
		return "", nil
	})
	_, err := tool.Call(t.Context(), tools.Call{Arguments: json.RawMessage(`{"Value": 5, "Typed": 6,
		"Fields": {"id": 1234567890123456789, "more": [1.5, -9007199254740993, {"n": 9007199254740991}, null]},
		"Items": [{"Value": 0.12345678901234567}, null, {}]}`)})
	require.NoError(t, err)
	assert.Equal(t, arguments{
		inner: inner{5.0}, Typed: "6",
		Fields: map[string]any{
			"id":   json.Number("1234567890123456789"),
			"more": []any{1.5, json.Number("-9007199254740993"), map[string]any{"n": 9007199254740991.0}, nil},
		},
		Items: []*inner{{0.12345678901234567}, nil, {}},
	}, got)
}
