// Package yamljson writes YAML as JSON. Keys keep their order, in which a model
// fills in a schema, and numbers keep every digit.
package yamljson

import (
	"encoding/json"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Encode returns a node of a document that passed [Check] as JSON. If expand is not nil,
// each scalar's text goes through it, and an unquoted one gets the type of what it becomes.
func Encode(node *yaml.Node, expand func(*yaml.Node) string) (json.RawMessage, error) {
	// Decoding refuses repeated keys, and merges of what is no mapping.
	if err := node.Decode(new(any)); err != nil {
		return nil, err
	}
	return encoder{expand}.append(nil, node), nil
}

type encoder struct {
	expand func(*yaml.Node) string
}

func (e encoder) append(out []byte, node *yaml.Node) []byte {
	switch node.Kind {
	case yaml.AliasNode:
		return e.append(out, node.Alias)
	case yaml.MappingNode:
		out = append(out, '{')
		for i, pair := range members(node) {
			out = e.append(append(appendString(comma(out, i), pair[0].Value), ':'), pair[1])
		}
		return append(out, '}')
	case yaml.SequenceNode:
		out = append(out, '[')
		for i, item := range node.Content {
			out = e.append(comma(out, i), item)
		}
		return append(out, ']')
	}
	scalar := *node
	if e.expand != nil {
		if scalar.Value = e.expand(node); scalar.Value != node.Value && node.Style == 0 {
			scalar.Tag = ""
		}
	}
	return appendScalar(out, &scalar)
}

// members returns a mapping's own keys and values, then those that it merges with <<.
func members(node *yaml.Node) [][]*yaml.Node {
	var own, merged [][]*yaml.Node
	switch node.Kind {
	case yaml.AliasNode:
		return members(node.Alias)
	case yaml.SequenceNode:
		for _, source := range node.Content {
			merged = append(merged, members(source)...)
		}
	default:
		for pair := range slices.Chunk(node.Content, 2) {
			if pair[0].ShortTag() == "!!merge" {
				merged = append(merged, members(pair[1])...)
			} else {
				own = append(own, pair)
			}
		}
	}
	for _, pair := range merged {
		if !slices.ContainsFunc(own, func(p []*yaml.Node) bool { return p[0].Value == pair[0].Value }) {
			own = append(own, pair)
		}
	}
	return own
}

func appendScalar(out []byte, node *yaml.Node) []byte {
	switch literal := strings.ToLower(node.Value); node.ShortTag() {
	case "!!null":
		return append(out, "null"...)
	case "!!bool", "!!int", "!!float":
		if json.Valid([]byte(literal)) {
			return append(out, literal...)
		}
		var number float64
		if node.Decode(&number) == nil {
			if encoded, err := json.Marshal(number); err == nil {
				return append(out, encoded...)
			}
		}
	}
	return appendString(out, node.Value)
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
