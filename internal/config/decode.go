package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/keel-agents/keel/agents/quota"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/internal/yamljson"
)

// readFile reads keel.yaml, and reports the mistakes in it together, each with its line.
func readFile(path string, env Env) (*File, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return (&decoder{env: env}).load(path, data)
}

// parseOffline is [readFile] for a config that will not be run, and that need not be saved
// yet. The variables that hold its secrets and addresses may be unset.
func parseOffline(path string, data []byte, env Env) (*File, error) {
	return (&decoder{env: env, offline: true}).load(path, data)
}

func (d *decoder) load(path string, data []byte) (*File, error) {
	source, err := decodeText(path, data)
	if err != nil {
		return nil, err
	}
	root, err := parse(source)
	if err != nil {
		return nil, syntaxError(path, source, err)
	}
	f := &File{path: path, lines: map[string]int{}}
	if root == nil {
		return f, nil
	}
	d.file = f
	steps := migrations()
	if err := d.migrate(root, steps[:]); err != nil {
		return nil, err
	}
	d.decode(root, reflect.ValueOf(f).Elem(), "")
	return f, errors.Join(d.errs...)
}

// decodeText returns a file's text, with \n for every line end.
func decodeText(path string, data []byte) (string, error) {
	source, err := decodeSaved(path, data)
	return text.LF(source), err
}

// decodeSaved returns a file's text, with its line ends as they were saved.
func decodeSaved(path string, data []byte) (string, error) {
	source, err := text.Decode(data)
	if err != nil {
		return "", fmt.Errorf("%s %w; save it as UTF-8", path, err)
	}
	return source, nil
}

// parse returns the one document in source, or nil if it has none.
func parse(source string) (*yaml.Node, error) {
	var root *yaml.Node
	dec := yaml.NewDecoder(strings.NewReader(source))
	for {
		var doc yaml.Node
		err := dec.Decode(&doc)
		switch {
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, err
		case yamljson.IsNull(doc.Content[0]):
			continue // A stray --- begins an empty document.
		case root != nil:
			return nil, fmt.Errorf("line %d: a second document begins here; remove the --- before it", doc.Content[0].Line)
		}
		root = doc.Content[0]
		if line, err := yamljson.Check(root); err != nil {
			return nil, fmt.Errorf("line %d: %w", line, err)
		}
	}
}

// syntaxError puts the YAML library's errors in the form of the others, with the likely fix.
func syntaxError(path, source string, err error) error {
	message := strings.TrimPrefix(err.Error(), "yaml: ")
	if !strings.HasPrefix(message, "line ") {
		message = "line 1: " + message
	}
	before, _, pasted := strings.Cut(source, "\u00A0")
	switch {
	case pasted:
		message += fmt.Sprintf("; line %d has a no-break space, as text from a web page does, and YAML needs a plain one", 1+strings.Count(before, "\n"))
	case strings.HasPrefix(source, "```"):
		message += "; remove the ``` lines around the YAML"
	case strings.Contains(message, "cannot start any token"), strings.Contains(message, "tab character"):
		message += "; indent with spaces, and quote a value that begins with @ or `"
	case strings.Contains(message, "mapping values are not allowed"):
		message += `; check the indentation, and quote a value that holds ": "`
	case strings.Contains(message, "did not find expected ','"):
		message += "; inside { } or [ ], quote a value that holds ${…}"
	}
	return fmt.Errorf("%s:%s", path, strings.TrimPrefix(message, "line "))
}

// maxErrors keeps a file that is not a config at all from filling the screen.
const maxErrors = 20

var (
	errNotMapping = errors.New("expected keys with values, such as {key: value}")
	errNotList    = errors.New("expected a list, such as [one, two]")
	errNotScalar  = errors.New("expected a single value; quote text that begins with { or [")
)

// decoder fills Go values from YAML nodes. The library's own cannot expand
// variables, suggest a key, or remember the line of a value that proves wrong later.
type decoder struct {
	file *File
	env  Env
	errs []error
	// offline lets the variables of connections be unset, but with callsModels not those of providers.
	offline, callsModels bool
}

func (d *decoder) fail(node *yaml.Node, path string, err error) {
	if path != "" {
		err = fmt.Errorf("%s: %w", path, err)
	}
	if len(d.errs) < maxErrors {
		d.errs = append(d.errs, fmt.Errorf("%s:%d: %w", d.file.path, node.Line, err))
	}
}

// decode fills a value from a node, and records any mistake under path. Null leaves the value as it is.
func (d *decoder) decode(node *yaml.Node, into reflect.Value, path string) {
	node = yamljson.Resolve(node)
	if yamljson.IsNull(node) {
		return
	}
	switch kind := into.Kind(); {
	case into.Type() == reflect.TypeFor[json.RawMessage]():
		into.SetBytes(d.toJSON(node, path))
	case kind == reflect.Pointer:
		into.Set(reflect.New(into.Type().Elem()))
		d.decode(node, into.Elem(), path)
	case kind == reflect.Struct:
		d.decodeStruct(node, into, path)
	case kind == reflect.Map:
		into.Set(reflect.MakeMap(into.Type()))
		for _, e := range d.entries(node, path) {
			value := reflect.New(into.Type().Elem()).Elem()
			d.decode(e.value, value, d.child(path, e.key))
			into.SetMapIndex(reflect.ValueOf(e.key.Value), value)
		}
	case kind == reflect.Slice:
		d.decodeSlice(node, into, path)
	default:
		d.decodeScalar(node, into, path)
	}
}

func (d *decoder) decodeSlice(node *yaml.Node, into reflect.Value, path string) {
	if node.Kind != yaml.SequenceNode {
		d.fail(node, path, errNotList)
		return
	}
	into.Set(reflect.MakeSlice(into.Type(), len(node.Content), len(node.Content)))
	for i, item := range node.Content {
		known := len(d.errs)
		d.decode(item, into.Index(i), path)
		if q, isQuota := reflect.TypeAssert[quota.Quota](into.Index(i)); isQuota && len(d.errs) == known {
			if err := q.Check(); err != nil { // Here, since only keys have lines later.
				d.fail(item, path, err)
			}
		}
	}
}

// decodeScalar expands variables after the YAML is parsed, so that no value of one can add keys.
func (d *decoder) decodeScalar(node *yaml.Node, into reflect.Value, path string) {
	if node.Kind != yaml.ScalarNode {
		d.fail(node, path, errNotScalar)
		return
	}
	written := node.Value
	if d.offline && (!d.callsModels || !strings.HasPrefix(path, "providers.")) {
		written = d.env.withPlaceholders(path, written)
	}
	value, err := d.env.expand(written)
	if err == nil {
		err = setScalar(into, value)
	}
	if err != nil {
		d.fail(node, path, err)
	}
}

func (d *decoder) toJSON(node *yaml.Node, path string) json.RawMessage {
	if node.Kind != yaml.MappingNode {
		d.fail(node, path, errNotMapping)
		return nil
	}
	encoded, err := yamljson.Encode(node, func(scalar *yaml.Node) string {
		value, err := d.env.expand(scalar.Value)
		if err != nil {
			d.fail(scalar, path, err)
		}
		return value
	})
	if err != nil {
		d.fail(node, path, errors.New(text.Line(strings.TrimPrefix(err.Error(), "yaml: "), 300)))
	}
	return encoded
}

// decodeStruct refuses unknown keys. A scalar goes to the field that is tagged as the shorthand, if any.
func (d *decoder) decodeStruct(node *yaml.Node, into reflect.Value, path string) {
	var keys []string
	fields := map[string]reflect.Value{}
	for field, value := range into.Fields() {
		key, shorthand := strings.CutSuffix(field.Tag.Get("yaml"), ",shorthand")
		if shorthand && node.Kind == yaml.ScalarNode {
			d.decode(node, value, path)
			return
		}
		key, _, _ = strings.Cut(key, ",")
		if key != "" && key != "-" {
			keys, fields[key] = append(keys, key), value
		}
	}
	for _, e := range d.entries(node, path) {
		if field, ok := fields[e.key.Value]; ok {
			d.decode(e.value, field, d.child(path, e.key))
		} else {
			d.fail(e.key, path, fmt.Errorf("unknown key %q; %s", e.key.Value, text.Hint(e.key.Value, keys)))
		}
	}
}

// child returns the path of a key, and remembers its line.
func (d *decoder) child(path string, key *yaml.Node) string {
	path = strings.TrimPrefix(path+"."+key.Value, ".")
	d.file.lines[path] = key.Line
	return path
}

type entry struct{ key, value *yaml.Node }

// entries returns a mapping's own entries in order, then those that it merges with <<.
func (d *decoder) entries(node *yaml.Node, path string) []entry {
	if node == nil {
		return nil
	}
	if node.Kind != yaml.MappingNode {
		d.fail(node, path, errNotMapping)
		return nil
	}
	var all, merged []entry
	lines := map[string]int{}
	for pair := range slices.Chunk(node.Content, 2) {
		key, value := pair[0], pair[1]
		switch {
		case key.ShortTag() == "!!merge" && value.Kind == yaml.SequenceNode:
			for _, source := range value.Content {
				merged = append(merged, d.entries(yamljson.Resolve(source), path)...)
			}
		case key.ShortTag() == "!!merge":
			merged = append(merged, d.entries(yamljson.Resolve(value), path)...)
		case lines[key.Value] != 0:
			d.fail(key, path, fmt.Errorf("the key %q is also on line %d; keep one", key.Value, lines[key.Value]))
		default:
			all, lines[key.Value] = append(all, entry{key, value}), key.Line
		}
	}
	for _, e := range merged {
		if lines[e.key.Value] == 0 {
			all, lines[e.key.Value] = append(all, e), e.key.Line
		}
	}
	return all
}

func setScalar(into reflect.Value, value string) error {
	wrong := func(want string) error { return fmt.Errorf("expected %s, and not %q", want, text.Line(value, 40)) }
	trimmed := strings.TrimSpace(value)
	switch kind := into.Kind(); {
	case into.Type() == reflect.TypeFor[time.Duration]():
		duration, err := text.ParseDuration(trimmed)
		if err != nil {
			return wrong("a duration, such as 30s, 10m or 2h")
		}
		into.SetInt(int64(duration))
	case into.Type() == reflect.TypeFor[mcpTimeout]():
		return into.Addr().Interface().(*mcpTimeout).set(value)
	case kind == reflect.Int:
		n, err := strconv.Atoi(strings.ReplaceAll(trimmed, "_", ""))
		if err != nil || n < 1 {
			return wrong("a whole number from 1")
		}
		into.SetInt(int64(n))
	case kind == reflect.Float64:
		n, err := strconv.ParseFloat(trimmed, 64)
		if err != nil || n < 0 || math.IsNaN(n) || math.IsInf(n, 0) {
			return wrong("a number from 0, such as 0.25")
		}
		into.SetFloat(n)
	case kind == reflect.Bool:
		var b bool
		err := yaml.Unmarshal([]byte(trimmed), &b)
		if err != nil || trimmed == "" {
			return wrong("true or false")
		}
		into.SetBool(b)
	default:
		into.SetString(value)
	}
	return nil
}

// migration turns a config of one version into the next, in memory. It moves
// nodes rather than make them, so that errors still name the lines of the file.
type migration func(root *yaml.Node)

// migrations has the step from version 1 first. Raising version makes room for another.
func migrations() [version - 1]migration { return [...]migration{} }

// migrate brings a config up to the version that follows the last step. One
// that names no version has version 1, in every release.
func (d *decoder) migrate(root *yaml.Node, steps []migration) error {
	written, newest := 1, len(steps)+1
	quiet := decoder{file: d.file, env: d.env} // Decoding the whole reports any mistakes.
	for _, e := range quiet.entries(yamljson.Resolve(root), "") {
		if e.key.Value == "version" {
			quiet.decode(e.value, reflect.ValueOf(&written).Elem(), quiet.child("", e.key))
		}
	}
	if written > newest {
		return d.file.At("version", fmt.Errorf("this Keel reads version %d, and not %d; upgrade it", newest, written))
	}
	for _, step := range steps[max(written, 1)-1:] {
		step(root)
	}
	return nil
}
