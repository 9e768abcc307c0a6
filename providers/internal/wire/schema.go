package wire

import (
	"bytes"
	"encoding/json"
	"slices"

	"github.com/keel-agents/keel/events"
)

// Parameters returns a tool's schema with the root that every service demands.
func Parameters(tool events.ToolSpec) (Object, error) {
	schema := Object{}
	if len(tool.Parameters) > 0 && string(tool.Parameters) != "null" {
		portable, _ := Rewrite(tool.Parameters, func(Object) bool { return true })
		if json.Unmarshal(portable, &schema) != nil {
			return nil, Rejected("the parameters of the tool %s are not a JSON Schema object", tool.Name)
		}
	}
	schema["type"] = JSON("object")
	if schema["properties"] == nil {
		schema["properties"] = JSON(Object{})
	}
	return schema, nil
}

// Rewrite applies edit to a schema and to each one inside it, and drops $schema,
// which Gemini refuses. It reports whether all were objects that edit approved.
func Rewrite(schema json.RawMessage, edit func(Object) bool) (json.RawMessage, bool) {
	var node Object
	if json.Unmarshal(schema, &node) != nil || node == nil {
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
			node[keyword] = mapValues(value, rewrite)
		}
	}
	return JSON(node), approved
}

// mapValues keeps the order of an object's keys: a model writes properties in
// the order that its schema gives them.
func mapValues(object json.RawMessage, f func(json.RawMessage) json.RawMessage) json.RawMessage {
	tokens := json.NewDecoder(bytes.NewReader(object))
	if open, _ := tokens.Token(); open != json.Delim('{') {
		return object
	}
	var members [][]byte
	for tokens.More() {
		key, _ := tokens.Token()
		var value json.RawMessage
		if tokens.Decode(&value) != nil {
			return object
		}
		members = append(members, slices.Concat(JSON(key), []byte(":"), f(value)))
	}
	return slices.Concat([]byte("{"), bytes.Join(members, []byte(",")), []byte("}"))
}

// ObjectSchema returns a schema if its root is an object, the only kind of
// answer that OpenAI's protocols can ask for.
func ObjectSchema(schema json.RawMessage) (Object, bool) {
	root, err := Parameters(events.ToolSpec{Parameters: schema})
	var declared Object
	return root, err == nil && json.Unmarshal(schema, &declared) == nil && declared.String("type") == "object"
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
