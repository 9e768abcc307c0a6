// Package yamljson writes YAML as JSON, for keel.yaml and the front matter of skills. Call
// [Check] on a parsed document, and then [Encode] on any of its nodes.
//
// Converters that decode into maps would not do. Here keys keep their order, which is the
// order in which a model fills in a schema, and numbers keep every digit.
package yamljson

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/keel-agents/keel/internal/text"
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
		scalar.Value = e.expand(node)
		if scalar.Value != node.Value && node.Style == 0 {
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
		if err := node.Decode(&number); err != nil {
			break
		}
		// This turns 0x10 into 16. JSON has no .inf or .nan, so those stay text.
		if encoded, err := json.Marshal(number); err == nil {
			return append(out, encoded...)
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

// The limits on a document, in which an alias counts as all that it stands for.
const (
	maxValues = 100_000
	maxBytes  = 16 << 20
)

// Check says where and why a document is too large to walk. One that passes has no
// cycle. The library's own check lets a long text be repeated without end.
func Check(root *yaml.Node) (line int, err error) {
	var values, bytes int
	var open []*yaml.Node // The ancestors of the node that is being walked.
	var walk func(node *yaml.Node) error
	walk = func(node *yaml.Node) error {
		line = node.Line
		if node.Kind == yaml.AliasNode && slices.Contains(open, node.Alias) {
			return fmt.Errorf("the alias *%s is inside the value that it stands for", text.Line(node.Value, 40))
		}
		node = Resolve(node)
		values++
		bytes += len(node.Value)
		switch {
		case values > maxValues:
			return fmt.Errorf("with its aliases written out, the YAML has over %d values, which is the limit", maxValues)
		case bytes > maxBytes:
			return fmt.Errorf("with its aliases written out, the YAML has over %d MiB, which is the limit", maxBytes>>20)
		case node.Kind != yaml.ScalarNode && len(open) == text.MaxDepth:
			return fmt.Errorf("the YAML nests more than %d deep, which is the limit", text.MaxDepth)
		}
		open = append(open, node)
		for _, child := range node.Content {
			if err := walk(child); err != nil {
				return err
			}
		}
		open = open[:len(open)-1]
		return nil
	}
	err = walk(root)
	return line, err
}

// Resolve returns what an alias stands for, and any other node as it is.
func Resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// IsNull reports whether a node is null or absent.
func IsNull(node *yaml.Node) bool { return node == nil || node.ShortTag() == "!!null" }
