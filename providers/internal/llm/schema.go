package llm

import (
	"bytes"
	"encoding/json"
	"slices"

	"github.com/keel-agents/keel/events"
)

// Rewrite applies edit to a schema and to each one inside it, and drops $schema,
// which Gemini refuses. It reports whether all were objects that edit approved.
func Rewrite(schema json.RawMessage, edit func(Object) bool) (json.RawMessage, bool) {
	node, ok := AsObject(schema)
	if !ok {
		return schema, false
	}
	delete(node, "$schema")
	approved := edit(node)
	rewrite := func(inner json.RawMessage) json.RawMessage {
		inner, ok := Rewrite(inner, edit)
		approved = approved && ok
		return inner
	}
	for keyword, value := range node {
		switch keyword {
		case "items":
			node[keyword] = rewrite(value)
		case "anyOf", "oneOf", "allOf", "prefixItems":
			list := elements(value)
			for i := range list {
				list[i] = rewrite(list[i])
			}
			node[keyword] = JSON(list)
		case "properties", "$defs", "definitions":
			named := members(value)
			for i := range named {
				named[i].value = rewrite(named[i].value)
			}
			node[keyword] = object(named)
		case "additionalProperties":
			if bytes.HasPrefix(value, []byte("{")) {
				node[keyword] = rewrite(value)
			}
		}
	}
	return JSON(node), approved
}

// ObjectSchema returns a schema if its root is an object, the only kind of
// answer that OpenAI's protocols can ask for.
func ObjectSchema(schema json.RawMessage) (Object, bool) {
	root, err := Parameters(events.ToolSpec{Parameters: schema})
	declared, _ := AsObject(schema)
	return root, err == nil && declared.String("type") == "object"
}

// Strict reports whether OpenAI's strict mode takes a schema as it is.
func Strict(schema json.RawMessage) bool {
	supported := []string{
		"type", "title", "description", "properties", "required", "additionalProperties", "items", "enum", "const",
		"anyOf", "$defs", "$ref", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems",
	}
	_, strict := Rewrite(schema, func(node Object) bool {
		for keyword := range node {
			if !slices.Contains(supported, keyword) {
				return false
			}
		}
		switch {
		case node["$ref"] != nil:
			return len(node) == 1
		case node["anyOf"] != nil:
			return node["type"] == nil
		case HasType(node, "array"):
			return node["items"] != nil
		case HasType(node, "object"):
			properties, required := CountProperties(node)
			return string(node["additionalProperties"]) == "false" && required == properties
		}
		return node["type"] != nil
	})
	return strict
}

// HasType reports whether a schema names a type, alone or among others.
func HasType(node Object, name string) bool { return bytes.Contains(node["type"], JSON(name)) }

// CountProperties returns how many properties a schema describes, and requires.
func CountProperties(node Object) (properties, required int) {
	var described Object
	var names []string
	_ = json.Unmarshal(node["properties"], &described)
	_ = json.Unmarshal(node["required"], &names)
	return len(described), len(names)
}
