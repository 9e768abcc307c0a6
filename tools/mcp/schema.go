package mcp

import (
	"encoding/json"
	"regexp"

	"github.com/keel-agents/keel/internal/expr"
)

// object is a JSON object, as the SDK decodes one.
type object = map[string]any

// parameters mends the slips that servers commonly make in a schema. A mend only
// ever loosens it, and the server still checks its own arguments.
func parameters(inputSchema any) json.RawMessage {
	root, _ := inputSchema.(object)
	if root == nil {
		root = object{}
	}
	mend(root)
	if _, several := root["type"].([]any); several || root["type"] == nil {
		root["type"] = "object"
	}
	if root["properties"] == nil {
		root["properties"] = object{} // Some providers insist on it.
	}
	encoded, _ := json.Marshal(root) // It was decoded from JSON.
	if _, err := expr.CompileSchema(encoded); err != nil {
		delete(root, "$schema") // It may name an unknown dialect, or the wrong one.
		encoded, _ = json.Marshal(root)
	}
	return encoded
}

func mend(node any) {
	switch node := node.(type) {
	case []any:
		for _, item := range node {
			mend(item)
		}
	case object:
		for keyword, value := range node {
			switch {
			case keyword == "const", keyword == "default", keyword == "examples":
			case value == nil, unusable(keyword, value):
				delete(node, keyword)
			case keyword == "properties", keyword == "$defs", keyword == "definitions":
				named, _ := value.(object) // Its keys are names, and not keywords.
				for _, child := range named {
					mend(child)
				}
			case keyword != "enum":
				mend(value)
			}
		}
	}
}

func unusable(keyword string, value any) bool {
	switch value := value.(type) {
	case bool: // These were flags in early drafts.
		return keyword == "required" || keyword == "exclusiveMinimum" || keyword == "exclusiveMaximum"
	case string: // Go's patterns have no lookahead.
		if keyword == "pattern" {
			_, err := regexp.Compile(value)
			return err != nil
		}
	}
	return false
}
