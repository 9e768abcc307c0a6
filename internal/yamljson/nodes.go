package yamljson

import "go.yaml.in/yaml/v3"

// Resolve returns what an alias stands for, and any other node as it is.
func Resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// IsNull reports whether a node is null or absent.
func IsNull(node *yaml.Node) bool { return node == nil || node.ShortTag() == "!!null" }
