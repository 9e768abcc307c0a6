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
		normal, _ := Rewrite(tool.Parameters, normalize)
		if err := json.Unmarshal(normal, &schema); err != nil {
			return nil, Rejected("the parameters of the tool %s are not a JSON Schema object", tool.Name)
		}
	}
	schema["type"] = JSON("object")
	flatten(schema)
	parametersCache.Add(string(tool.Parameters), maps.Clone(schema))
	return schema, nil
}

// normalize fixes what Anthropic refuses as not of draft 2020-12, and the array
// without items that OpenAI refuses.
func normalize(node Object) bool {
	maps.DeleteFunc(node, func(keyword string, value json.RawMessage) bool {
		return string(value) == "null" && keyword != "const" && keyword != "default"
	})
	if bytes.HasPrefix(node["items"], []byte("[")) {
		node["prefixItems"] = node["items"]
		delete(node, "items")
		delete(node, "additionalItems")
	}
	if HasType(node, "array") && node["items"] == nil {
		node["items"] = JSON(Object{})
	}
	return true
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
		root["description"] = JSON(strings.TrimSpace(root.String("description") + "\n\nIt must also match this JSON Schema: " + string(JSON(moved))))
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
	section, name, _ := strings.Cut(strings.TrimPrefix(node.String("$ref"), "#/"), "/")
	definitions, _ := AsObject(root[section])
	if target, ok := AsObject(definitions[name]); ok {
		return target
	}
	return node
}
