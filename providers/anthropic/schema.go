package anthropic

import (
	"encoding/json"
	"maps"
	"slices"

	"github.com/keel-agents/keel/providers/internal/llm"
)

// The service compiles no schema with more of these.
const (
	maxOptional = 24
	maxUnions   = 16
)

// enforceable returns the part of a schema that the service can enforce, or
// nil if that would rule out answers that the schema is meant to allow. The
// caller checks the bounds and patterns that are left out.
func enforceable(schema json.RawMessage) json.RawMessage {
	enforced := []string{"type", "title", "description", "properties", "required", "items", "enum", "const", "anyOf"}
	structural := []string{"$ref", "oneOf", "allOf", "prefixItems", "patternProperties"}
	var optional, unions int
	narrowed, ok := llm.Rewrite(schema, func(node llm.Object) bool {
		if slices.ContainsFunc(structural, func(keyword string) bool { return node[keyword] != nil }) {
			return false
		}
		additional := string(node["additionalProperties"])
		maps.DeleteFunc(node, func(keyword string, _ json.RawMessage) bool { return !slices.Contains(enforced, keyword) })
		if node["anyOf"] != nil || node["type"] != nil && node.String("type") == "" {
			unions++
		}
		switch {
		case llm.HasType(node, "object"):
			properties, required := llm.CountProperties(node)
			optional += properties - required
			node["additionalProperties"] = llm.JSON(false)
			return additional == "false" || additional == "" && properties > 0 && properties >= required
		case llm.HasType(node, "array"):
			return node["items"] != nil
		}
		return node["type"] != nil || node["anyOf"] != nil || node["enum"] != nil || node["const"] != nil
	})
	if !ok || optional > maxOptional || unions > maxUnions {
		return nil
	}
	return narrowed
}
