package config

import (
	"encoding/json"
	"flag"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/jsonschema-go/jsonschema"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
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
		"providers: {p: {retry_for: 0}}":               true,
		"mcp: {m: {timeout: 30, env: {PORT: 80}}}":     true,
		"quotas: [{per: user, period: day, runs: 5}]":  true,
		"quotas: [{per: team, period: day, runs: 5}]":  false,
		"quotas: [{per: user, period: week, runs: 5}]": false,
		"quotas: [{per: user, period: day, runs: 0}]":  false,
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
		_, loadErr := parseOffline("keel.yaml", []byte(source), Env{"N": "7"})
		schemaErr := compiled.Validate(asJSON)
		name, _, _ := strings.Cut(source, "\n")
		assert.Equal(t, valid, loadErr == nil, "the decoder, of %s: %v", name, loadErr)
		assert.Equal(t, valid, schemaErr == nil, "the schema, of %s: %v", name, schemaErr)
	}
}

// choices is the values of the fields that take only a few.
var choices = map[string][]any{
	"Provider.Type":   {"openai", "openai-chat", "anthropic", "gemini", "deepseek", "qwen"},
	"Quota.Per":       {"user", "tenant", "agent"},
	"Quota.Period":    {"day", "month"},
	"Webhook.Scheme":  {"bearer", "github", "hmac", "slack", "standard", "stripe"},
	"Agent.WhenBusy":  {agents.Queue, agents.Reject, agents.Interrupt, agents.Steer},
	"Memory.Strategy": {events.Summarize, events.Trim, events.Handoff},
}

// schemaOf describes what decoder.decode takes for a type. It keeps to draft 7, which most editors know.
func schemaOf(t *testing.T, typ reflect.Type) *jsonschema.Schema {
	orNull := func(types ...string) []string { return append(types, "null") }
	switch kind := typ.Kind(); {
	case typ == reflect.TypeFor[json.RawMessage]():
		return &jsonschema.Schema{Types: orNull("object")}
	case kind == reflect.Pointer:
		return schemaOf(t, typ.Elem())
	case kind == reflect.Struct:
		return structSchema(t, typ)
	case kind == reflect.Map:
		return &jsonschema.Schema{Types: orNull("object"), AdditionalProperties: schemaOf(t, typ.Elem())}
	case kind == reflect.Slice:
		return &jsonschema.Schema{Types: orNull("array"), Items: schemaOf(t, typ.Elem())}
	case typ == reflect.TypeFor[time.Duration]():
		return &jsonschema.Schema{Ref: "#/definitions/duration"}
	case typ == reflect.TypeFor[mcpTimeout]():
		return &jsonschema.Schema{Ref: "#/definitions/text"}
	default:
		name, ok := map[reflect.Kind]string{reflect.Int: "count", reflect.Float64: "number", reflect.Bool: "boolean", reflect.String: "text"}[kind]
		require.True(t, ok, "the schema has no form for %s", typ)
		return &jsonschema.Schema{Ref: "#/definitions/" + name}
	}
}

func scalarSchemas() map[string]*jsonschema.Schema {
	orVariable := func(forms ...*jsonschema.Schema) *jsonschema.Schema {
		return &jsonschema.Schema{AnyOf: append(forms, &jsonschema.Schema{Ref: "#/definitions/variable"})}
	}
	return map[string]*jsonschema.Schema{
		"variable": {Types: []string{"string", "null"}, Pattern: `\$\{[A-Za-z_]`},
		"text":     {Types: []string{"string", "number", "boolean", "null"}},
		"count":    orVariable(&jsonschema.Schema{Type: "integer", Minimum: new(1.0)}),
		"number":   orVariable(&jsonschema.Schema{Type: "number", Minimum: new(0.0)}),
		"boolean":  orVariable(&jsonschema.Schema{Type: "boolean"}),
		"duration": orVariable(
			&jsonschema.Schema{Type: "string", Pattern: `^([0-9]+d|([0-9.]+(ns|us|µs|ms|s|m|h))+)$`, Examples: []any{"30s", "10m", "2h", "7d"}},
			&jsonschema.Schema{Const: new(any(0))}),
	}
}

func structSchema(t *testing.T, typ reflect.Type) *jsonschema.Schema {
	s := &jsonschema.Schema{
		Types: []string{"object", "null"}, Properties: map[string]*jsonschema.Schema{},
		AdditionalProperties: &jsonschema.Schema{Not: &jsonschema.Schema{}},
	}
	keys := map[string]string{}
	for field := range typ.Fields() {
		if key, _, _ := strings.Cut(field.Tag.Get("yaml"), ","); key != "" && key != "-" {
			keys[field.Name] = key
		}
	}
	docs := fieldDocs(t, typ)
	for field := range typ.Fields() {
		key, ok := keys[field.Name]
		if !ok {
			continue
		}
		property := schemaOf(t, field.Type)
		if values, ok := choices[typ.Name()+"."+field.Name]; ok {
			property = &jsonschema.Schema{AnyOf: []*jsonschema.Schema{{Enum: values}, {Ref: "#/definitions/variable"}}}
		}
		if doc := docs[field.Name]; doc != "" {
			if property.Ref != "" { // Draft 7 ignores what is beside a reference.
				property = &jsonschema.Schema{AllOf: []*jsonschema.Schema{property}}
			}
			property.Description = inKeys(doc, keys)
		}
		if strings.HasSuffix(field.Tag.Get("yaml"), ",shorthand") {
			s.Types = append(s.Types, "string")
		}
		s.Properties[key], s.PropertyOrder = property, append(s.PropertyOrder, key)
	}
	return s
}

// inKeys puts a doc comment on one line, in the config's words and not Go's.
func inKeys(doc string, keys map[string]string) string {
	doc = strings.NewReplacer("[Summarize]", "summarize", "[Options].Dir", "the config's folder", "is Name", "is its name").Replace(doc)
	return regexp.MustCompile(`\w+`).ReplaceAllStringFunc(strings.Join(strings.Fields(doc), " "), func(word string) string {
		if key, ok := keys[word]; ok {
			return key
		}
		return word
	})
}

// fieldDocs reads the doc comments of a struct's fields from its source.
func fieldDocs(t *testing.T, typ reflect.Type) map[string]string {
	paths, err := filepath.Glob(filepath.Join("../..", strings.TrimPrefix(typ.PkgPath(), "github.com/keel-agents/keel"), "*.go"))
	require.NoError(t, err)
	docs := map[string]string{}
	for _, path := range paths {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ParseComments)
		require.NoError(t, err)
		for node := range ast.Preorder(file) {
			if spec, ok := node.(*ast.TypeSpec); ok && spec.Name.Name == typ.Name() {
				for _, field := range spec.Type.(*ast.StructType).Fields.List {
					for _, name := range field.Names {
						docs[name.Name] = field.Doc.Text()
					}
				}
			}
		}
	}
	return docs
}
