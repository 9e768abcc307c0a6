package anthropic

import (
	"encoding/json"
	"maps"
	"slices"

	sdk "github.com/anthropics/anthropic-sdk-go/v2"

	"github.com/keel-agents/keel/providers/internal/wire"
)

// The service compiles no schema with more of these.
const (
	maxOptional = 24
	maxUnions   = 16
)

// outputFormat returns the part of a schema that the service can enforce, or
// nothing if that would rule out answers that the schema is meant to allow. The
// caller checks the bounds and patterns that are left out.
func outputFormat(schema json.RawMessage) sdk.JSONOutputFormatParam {
	enforced := []string{"type", "title", "description", "properties", "required", "items", "enum", "const", "anyOf"}
	structural := []string{"$ref", "oneOf", "allOf", "prefixItems", "patternProperties"}
	var optional, unions int
	narrowed, ok := wire.Rewrite(schema, func(node wire.Object) bool {
		if slices.ContainsFunc(structural, func(keyword string) bool { return node[keyword] != nil }) {
			return false
		}
		additional := string(node["additionalProperties"])
		maps.DeleteFunc(node, func(keyword string, _ json.RawMessage) bool { return !slices.Contains(enforced, keyword) })
		if node["anyOf"] != nil || node["type"] != nil && node.String("type") == "" {
			unions++
		}
		switch {
		case wire.HasType(node, "object"):
			properties, required := wire.CountProperties(node)
			optional += properties - required
			node["additionalProperties"] = wire.JSON(false)
			return additional == "false" || additional == "" && properties > 0 && properties >= required
		case wire.HasType(node, "array"):
			return node["items"] != nil
		}
		return node["type"] != nil || node["anyOf"] != nil || node["enum"] != nil || node["const"] != nil
	})
	var root wire.Object
	if !ok || optional > maxOptional || unions > maxUnions || json.Unmarshal(narrowed, &root) != nil {
		return sdk.JSONOutputFormatParam{}
	}
	return sdk.JSONOutputFormatParam{Schema: root.Fields()}
}
