package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/internal/yamljson"
)

// decoder fills Go values from YAML nodes. The library's own cannot expand
// variables, suggest a key, or remember the line of a value that proves wrong later.
type decoder struct {
	file *File
	env  Env
	errs []error
	// inspecting lets the variables of connections be unset.
	inspecting bool
}

func (d *decoder) fail(node *yaml.Node, path string, err error) {
	if path != "" {
		err = fmt.Errorf("%s: %w", path, err)
	}
	if len(d.errs) < 20 {
		d.errs = append(d.errs, fmt.Errorf("%s:%d: %w", d.file.path, node.Line, err))
	}
}

func (d *decoder) decode(node *yaml.Node, into reflect.Value, path string) {
	if node = yamljson.Resolve(node); yamljson.IsNull(node) {
		return
	}
	switch kind := into.Kind(); {
	case into.Type() == reflect.TypeFor[json.RawMessage]():
		if d.expect(node, yaml.MappingNode, path) {
			into.SetBytes(d.toJSON(node, path))
		}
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
		if d.expect(node, yaml.SequenceNode, path) {
			into.Set(reflect.MakeSlice(into.Type(), len(node.Content), len(node.Content)))
			for i, item := range node.Content {
				d.decode(item, into.Index(i), path)
			}
		}
	case d.expect(node, yaml.ScalarNode, path):
		written := node.Value
		if d.inspecting {
			written = d.env.standIn(path, written)
		}
		value, err := d.env.expand(written)
		if err == nil {
			err = setScalar(into, value)
		}
		if err != nil {
			d.fail(node, path, err)
		}
	}
}

func (d *decoder) toJSON(node *yaml.Node, path string) json.RawMessage {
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

func (d *decoder) decodeStruct(node *yaml.Node, into reflect.Value, path string) {
	var keys []string
	fields := map[string]reflect.Value{}
	for field, value := range into.Fields() {
		key, shorthand := strings.CutSuffix(field.Tag.Get("yaml"), ",shorthand")
		if shorthand && node.Kind == yaml.ScalarNode {
			d.decode(node, value, path)
			return
		}
		if key, _, _ = strings.Cut(key, ","); key != "" && key != "-" {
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

func (d *decoder) expect(node *yaml.Node, kind yaml.Kind, path string) bool {
	if node.Kind != kind {
		d.fail(node, path, errors.New(map[yaml.Kind]string{
			yaml.MappingNode:  "expected keys with values, such as {key: value}",
			yaml.SequenceNode: "expected a list, such as [one, two]",
			yaml.ScalarNode:   "expected a single value; quote text that begins with { or [",
		}[kind]))
	}
	return node.Kind == kind
}

type entry struct{ key, value *yaml.Node }

// entries returns a mapping's own entries in order, then those that it merges with <<.
func (d *decoder) entries(node *yaml.Node, path string) []entry {
	if node == nil || !d.expect(node, yaml.MappingNode, path) {
		return nil
	}
	var all, merged []entry
	lines := map[string]int{}
	for pair := range slices.Chunk(node.Content, 2) {
		switch key, value := pair[0], pair[1]; {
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
		if trimmed == "" || yaml.Unmarshal([]byte(trimmed), &b) != nil {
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
