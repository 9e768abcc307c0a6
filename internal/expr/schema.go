package expr

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/santhosh-tekuri/jsonschema/v6/kind"
	"golang.org/x/text/language"
	"golang.org/x/text/message"

	"github.com/keel-agents/keel/internal/cache"
	"github.com/keel-agents/keel/internal/text"
)

// schemas holds compiled schemas by their source. Every pinned agent and every replayed run
// has the same few tools, and compiling their schemas is half of what a replay costs.
var schemas = cache.New[string, *Schema](8 << 20)

// compiledGrowth is how many times larger than its source a compiled schema is taken to be.
// It is generous, since each {} in the source becomes a large struct.
const compiledGrowth = 256

// Schema is a compiled JSON Schema.
type Schema struct {
	compiled *jsonschema.Schema
}

// CompileSchema checks and compiles a schema. It follows no reference out of it.
func CompileSchema(source json.RawMessage) (*Schema, error) {
	if schema, ok := schemas.Get(string(source)); ok {
		return schema, nil
	}
	schema, err := compileSchema(source)
	if err != nil {
		return nil, err
	}
	schemas.AddSized(string(source), schema, len(source)*compiledGrowth)
	return schema, nil
}

// CheckParameters returns an error unless a schema is valid, and is that of an object.
func CheckParameters(parameters json.RawMessage) error {
	if _, err := CompileSchema(parameters); err != nil {
		return err
	}
	var root struct{ Type string }
	err := json.Unmarshal(parameters, &root)
	if err != nil || root.Type != "object" {
		return errors.New("the schema must have type: object at its root, since arguments are named")
	}
	return nil
}

func compileSchema(source json.RawMessage) (*Schema, error) {
	const url = "keel:///schema.json"
	if text.TooDeep(source) {
		return nil, fmt.Errorf("not a valid JSON Schema: it nests more than %d deep", text.MaxDepth)
	}
	doc, err := jsonschema.UnmarshalJSON(bytes.NewReader(source))
	if err != nil {
		return nil, fmt.Errorf("not JSON: %w", err)
	}
	compiler := jsonschema.NewCompiler()
	compiler.UseLoader(jsonschema.SchemeURLLoader{}) // The default one reads files.
	if err := compiler.AddResource(url, doc); err != nil {
		return nil, err
	}
	compiled, err := compiler.Compile(url)
	if invalid, ok := errors.AsType[*jsonschema.SchemaValidationError](err); ok {
		err = explain(invalid.Err)
	} else if outside, ok := errors.AsType[*jsonschema.LoadURLError](err); ok {
		err = fmt.Errorf("it refers to %s; put what it needs under $defs", outside.URL)
	}
	if err != nil {
		return nil, fmt.Errorf("not a valid JSON Schema: %w", err)
	}
	return &Schema{compiled: compiled}, nil
}

// Validate returns nil if a JSON text fits the schema. Otherwise its error lists up to ten
// violations, each with its location, in a fixed order.
func (s *Schema) Validate(data []byte) error {
	if text.TooDeep(data) {
		return fmt.Errorf("it nests more than %d deep", text.MaxDepth)
	}
	value, err := jsonschema.UnmarshalJSON(bytes.NewReader(data))
	if err != nil {
		return fmt.Errorf("not JSON: %w", err)
	}
	return explain(s.compiled.Validate(value))
}

func explain(err error) error {
	const most = 10
	invalid, ok := errors.AsType[*jsonschema.ValidationError](err)
	if !ok {
		return err
	}
	all := violations(invalid, message.NewPrinter(language.English))
	slices.Sort(all) // The library walks maps, and the same input must give the same event.
	all = slices.Compact(all)
	return errors.New(strings.Join(all[:min(len(all), most)], "; "))
}

func violations(err *jsonschema.ValidationError, printer *message.Printer) []string {
	if len(err.Causes) == 0 {
		if extra, ok := err.ErrorKind.(*kind.AdditionalProperties); ok {
			slices.Sort(extra.Properties)
		}
		violation := text.Excerpt(err.ErrorKind.LocalizedString(printer), 300)
		if len(err.InstanceLocation) > 0 {
			violation = "at /" + strings.Join(err.InstanceLocation, "/") + ": " + violation
		}
		return []string{violation}
	}
	var all []string
	for _, cause := range err.Causes {
		all = append(all, violations(cause, printer)...)
	}
	return all
}
