package yamljson

import (
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/keel-agents/keel/internal/text"
)

// The limits on a document, in which an alias counts as all that it stands for.
const (
	maxValues = 100_000
	maxBytes  = 16 << 20
)

// Check says where and why a document is too large to walk. One that passes has no
// cycle. The library's own check lets a long text be repeated without end.
func Check(root *yaml.Node) (line int, err error) {
	var values, bytes int
	var open []*yaml.Node
	var walk func(node *yaml.Node) error
	walk = func(node *yaml.Node) error {
		if line = node.Line; node.Kind == yaml.AliasNode {
			name := node.Value
			if node = node.Alias; slices.Contains(open, node) {
				return fmt.Errorf("the alias *%s is inside the value that it stands for", text.Line(name, 40))
			}
		}
		switch values, bytes = values+1, bytes+len(node.Value); {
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
