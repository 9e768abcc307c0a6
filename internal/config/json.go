package config

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"

	"go.yaml.in/yaml/v3"
)

var rawJSON = reflect.TypeFor[json.RawMessage]()

// appendJSON writes a node as JSON. Keys keep their order, in which a model
// fills in a schema, and numbers keep their digits.
func (d *decoder) appendJSON(out []byte, node *yaml.Node, path string) []byte {
	switch node = d.resolve(node); {
	case isNull(node):
		return append(out, "null"...)
	case node.Kind == yaml.MappingNode:
		out = append(out, '{')
		for i, e := range d.entries(node, path) {
			out = append(appendString(comma(out, i), e.key.Value), ':')
			out = d.appendJSON(out, e.value, path)
		}
		return append(out, '}')
	case node.Kind == yaml.SequenceNode:
		out = append(out, '[')
		for i, item := range node.Content {
			out = d.appendJSON(comma(out, i), item, path)
		}
		return append(out, ']')
	}
	scalar, err := d.scalarJSON(*node)
	if err != nil {
		d.fail(node, path, err)
	}
	return append(out, scalar...)
}

func (d *decoder) scalarJSON(node yaml.Node) ([]byte, error) {
	value, err := d.env.expand(node.Value)
	if err != nil {
		return nil, err
	}
	if value != node.Value && node.Style == 0 {
		node.Tag = "" // Unquoted, ${N} has the type of what it stands for.
	}
	switch node.Value = value; node.ShortTag() {
	case "!!bool":
		return []byte(strings.ToLower(value)), nil
	case "!!int", "!!float":
		if json.Valid([]byte(value)) {
			return []byte(value), nil
		}
		var number float64
		if node.Decode(&number) == nil {
			if encoded, err := json.Marshal(number); err == nil {
				return encoded, nil
			}
		}
		return nil, fmt.Errorf("JSON has no number %s", value)
	default:
		return appendString(nil, value), nil
	}
}

func comma(out []byte, i int) []byte {
	if i > 0 {
		return append(out, ',')
	}
	return out
}

func appendString(out []byte, s string) []byte {
	encoded, _ := json.Marshal(s) // A string always encodes.
	return append(out, encoded...)
}
