package config

import (
	"encoding/json"
	"flag"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/yamljson"
)

var update = flag.Bool("update", false, "write keel.schema.json")

func TestTheSchemaFollowsTheTypes(t *testing.T) {
	root := schemaOf(t, reflect.TypeFor[File]())
	root.Schema, root.Title, root.Definitions = "http://json-schema.org/draft-07/schema#", "keel.yaml", scalarSchemas()
	generated, err := json.MarshalIndent(root, "", "  ")
	require.NoError(t, err)
	if *update {
		require.NoError(t, os.WriteFile("keel.schema.json", append(generated, '\n'), 0o600))
		return
	}
	assert.JSONEq(t, string(generated), Schema, "run: go generate ./internal/config")
}

func TestTheSchemaAndTheDecoderAgree(t *testing.T) {
	compiled, err := expr.CompileSchema(json.RawMessage(Schema))
	require.NoError(t, err)
	sample, err := os.ReadFile("testdata/sample.yaml")
	require.NoError(t, err)
	for source, valid := range map[string]bool{
		string(sample):    true,
		"agents:\n  a:\n": true,
		`agents: {a: {max_steps: "${N}", stream: "${S:-true}", when_busy: "${W:-queue}", system: 7}}`: true,
		"agents: {a: &a {budget: {time: 1h30m}}, b: {<<: *a, approve: [rm, {tool: pay}]}}":            true,
		"providers: {p: {retry_for: 0}}":           true,
		"mcp: {m: {timeout: 30, env: {PORT: 80}}}": true,
		"agent: {}":                                false,
		"agents: {a: {max_step: 1}}":               false,
		"agents: {a: {max_steps: 0}}":              false,
		"agents: {a: {max_steps: many}}":           false,
		"agents: {a: {fallback: p/m}}":             false,
		"agents: {a: {approve: [{tools: pay}]}}":   false,
		"agents: {a: {budget: {dollars: -1}}}":     false,
		"tools: {t: {timeout: 30}}":                false,
		"tools: {t: {parameters: [type, object]}}": false,
	} {
		root, err := parse(source)
		require.NoError(t, err)
		asJSON, err := yamljson.Encode(root, nil)
		require.NoError(t, err)
		_, loadErr := Inspect("keel.yaml", []byte(source), Env{"N": "7"})
		schemaErr := compiled.Validate(asJSON)
		name, _, _ := strings.Cut(source, "\n")
		assert.Equal(t, valid, loadErr == nil, "the decoder, of %s: %v", name, loadErr)
		assert.Equal(t, valid, schemaErr == nil, "the schema, of %s: %v", name, schemaErr)
	}
}
