package llm

import (
	"bytes"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/cache"
)

// parametersCache has what [Parameters] made of each schema, since every request sends them all.
var parametersCache = cache.New[string, Object](8 << 20)

// Parameters returns a tool's schema in a form that every service takes, since
// one that is refused fails every request of its agent. It may allow more than
// the tool's own does.
func Parameters(tool events.ToolSpec) (Object, error) {
	if schema, known := parametersCache.Get(string(tool.Parameters)); known {
		return maps.Clone(schema), nil
	}
	schema := Object{}
	if len(tool.Parameters) > 0 && string(tool.Parameters) != "null" {
		normal, _ := Rewrite(tool.Parameters, func(node Object) bool {
			if node["$ref"] != nil && lookUp(tool.Parameters, node.String("$ref")) == nil {
				delete(node, "$ref") // No service fetches a schema, or takes a reference to nothing.
			}
			dropNonstandard(node, tool.Parameters)
			return normalize(node)
		})
		if err := json.Unmarshal(normal, &schema); err != nil {
			return nil, Rejected("the parameters of the tool %s are not a JSON Schema object", tool.Name)
		}
	}
	inlineRoot(schema)
	schema["type"] = JSON("object")
	flatten(schema)
	parametersCache.Add(string(tool.Parameters), maps.Clone(schema))
	return schema, nil
}

// inlineRoot replaces a reference at the root, where services look for the properties, with its target.
func inlineRoot(root Object) {
	target, ok := AsObject(lookUp(JSON(root), root.String("$ref")))
	if !ok {
		return
	}
	delete(root, "$ref")
	for keyword, value := range target {
		if root[keyword] == nil {
			root[keyword] = value
		}
	}
}

// flatten moves the keywords that OpenAI and Anthropic refuse at the root into
// its description, and gives the root the properties of their branches.
func flatten(root Object) {
	moved := Object{}
	var branches []json.RawMessage
	for _, keyword := range []string{"allOf", "anyOf", "oneOf", "not", "enum"} {
		if value := root[keyword]; value != nil {
			moved[keyword] = value
			delete(root, keyword)
			if strings.HasSuffix(keyword, "Of") {
				branches = append(branches, elements(value)...)
			}
		}
	}
	if len(moved) > 0 {
		describe(root, "It must also match this JSON Schema: "+string(JSON(moved)))
	}
	root["properties"] = object(withBranches(root, branches))
}

// withBranches returns the root's properties, and then those that only its
// branches describe.
func withBranches(root Object, branches []json.RawMessage) []member {
	properties := members(root["properties"])
	own := len(properties)
	forms := map[string][]json.RawMessage{}
	for _, branch := range branches {
		for _, p := range members(resolve(root, branch)["properties"]) {
			if !slices.ContainsFunc(properties, func(known member) bool { return known.key == p.key }) {
				properties = append(properties, p)
			}
			if !slices.ContainsFunc(forms[p.key], func(form json.RawMessage) bool { return bytes.Equal(form, p.value) }) {
				forms[p.key] = append(forms[p.key], p.value)
			}
		}
	}
	for i := own; i < len(properties); i++ {
		if alternatives := forms[properties[i].key]; len(alternatives) > 1 {
			properties[i].value = JSON(Object{"anyOf": JSON(alternatives)})
		}
	}
	return properties
}

// resolve returns a schema, or the definition in root that it refers to.
func resolve(root Object, schema json.RawMessage) Object {
	node, _ := AsObject(schema)
	if target, ok := AsObject(lookUp(JSON(root), node.String("$ref"))); ok {
		return target
	}
	return node
}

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
		case "items", "contains", "not", "if", "then", "else", "propertyNames":
			node[keyword] = rewrite(value)
		case "anyOf", "oneOf", "allOf", "prefixItems":
			list := elements(value)
			for i := range list {
				list[i] = rewrite(list[i])
			}
			node[keyword] = JSON(list)
		case "properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions":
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
