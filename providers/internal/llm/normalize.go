package llm

import (
	"bytes"
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// normalize fixes what makes a service refuse one node of a schema: Anthropic demands
// draft 2020-12, OpenAI an array's items, and Gemini a definition of what is required.
func normalize(node Object) bool {
	maps.DeleteFunc(node, isMalformed)
	normalizeType(node)
	if bytes.HasPrefix(node["items"], []byte("[")) {
		node["prefixItems"] = node["items"]
		delete(node, "items")
		delete(node, "additionalItems")
	}
	if HasType(node, "array") && node["items"] == nil {
		node["items"] = JSON(Object{})
	}
	// Draft 4 marks a bound as exclusive, where later ones give it as a number.
	for exclusive, bound := range map[string]string{"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"} {
		switch {
		case string(node[exclusive]) == "true" && node[bound] != nil:
			node[exclusive] = node[bound]
			delete(node, bound)
		case !isNumber(node[exclusive]):
			delete(node, exclusive)
		}
	}
	if pattern := node.String("pattern"); !isPortablePattern(pattern) {
		delete(node, "pattern")
		describe(node, "It must match the pattern "+pattern)
	}
	normalizeRequired(node)
	return true
}

// standardKeywords is those of draft 2020-12, and the earlier ones that its meta-schema still lists.
var standardKeywords = strings.Fields(`$id $ref $anchor $dynamicRef $dynamicAnchor $comment $defs definitions dependencies
	allOf anyOf oneOf not if then else dependentSchemas prefixItems items contains unevaluatedItems
	properties patternProperties additionalProperties propertyNames unevaluatedProperties
	type enum const multipleOf maximum exclusiveMaximum minimum exclusiveMinimum maxLength minLength pattern
	maxItems minItems uniqueItems maxContains minContains maxProperties minProperties required dependentRequired
	title description default deprecated readOnly writeOnly examples format contentEncoding contentMediaType contentSchema`)

// dropNonstandard removes the keywords that JSON Schema lacks, since Claude refuses most of
// them from 5.6 on. It keeps one that a reference in root leads through.
func dropNonstandard(node Object, root json.RawMessage) {
	if node["example"] != nil && node["examples"] == nil { // OpenAPI's form
		node["examples"] = array([]json.RawMessage{node["example"]})
	}
	maps.DeleteFunc(node, func(keyword string, _ json.RawMessage) bool {
		return !slices.Contains(standardKeywords, keyword) && !bytes.Contains(root, []byte(`"#/`+keyword+"/"))
	})
}

// isMalformed reports whether a keyword's value is not of the kind that the draft demands.
func isMalformed(keyword string, value json.RawMessage) bool {
	switch keyword {
	case "const", "default":
		return false
	case "title", "description", "format", "pattern", "$ref":
		return value[0] != '"'
	case "enum", "anyOf", "oneOf", "allOf", "prefixItems":
		return value[0] != '[' || len(elements(value)) == 0
	case "required", "examples":
		return value[0] != '['
	case "properties", "$defs", "definitions":
		return value[0] != '{'
	case "minimum", "maximum", "multipleOf", "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties":
		return !isNumber(value)
	}
	return string(value) == "null"
}

func isNumber(value json.RawMessage) bool {
	return len(value) > 0 && (value[0] == '-' || '0' <= value[0] && value[0] <= '9')
}

// typeNames has JSON Schema's types, and the names that other languages give them.
var typeNames = map[string]string{
	"string": "string", "number": "number", "integer": "integer", "boolean": "boolean", "array": "array", "object": "object", "null": "null",
	"str": "string", "float": "number", "double": "number", "int": "integer", "long": "integer", "bool": "boolean", "list": "array", "dict": "object",
}

// normalizeType spells the types as the draft does. An unknown one, such as "any", allows all.
func normalizeType(node Object) {
	if node["type"] == nil {
		return
	}
	var types []string
	for _, element := range elements(node["type"]) {
		written := string(bytes.Trim(element, `"`))
		name, known := typeNames[strings.ToLower(written)]
		if !known {
			types = nil
			break
		}
		if !slices.Contains(types, name) {
			types = append(types, name)
		}
	}
	switch {
	case len(types) == 0:
		delete(node, "type")
	case node["type"][0] == '[':
		node["type"] = JSON(types)
	default:
		node["type"] = JSON(types[0])
	}
}

// normalizeRequired drops repeated names, and defines each that nothing else could.
func normalizeRequired(node Object) {
	if node["required"] == nil {
		return
	}
	var written []string
	_ = json.Unmarshal(node["required"], &written) // An element that is no string stays empty.
	composed := slices.ContainsFunc([]string{"$ref", "allOf", "anyOf", "oneOf"}, func(keyword string) bool { return node[keyword] != nil })
	names, properties := []string{}, members(node["properties"])
	for _, name := range written {
		if name == "" || slices.Contains(names, name) {
			continue
		}
		names = append(names, name)
		defined := slices.ContainsFunc(properties, func(m member) bool { return m.key == name })
		if !defined && !composed && HasType(node, "object") {
			properties = append(properties, member{name, JSON(Object{})})
			node["properties"] = object(properties)
		}
	}
	node["required"] = JSON(names)
}

// unportableSyntax is what Go compiles, and the Python that checks schemas at OpenAI does not.
var unportableSyntax = regexp.MustCompile(`\\[pPz]|\(\?<`)

// isPortablePattern reports whether a pattern keeps to what all engines know. Servers that
// turn a schema into a grammar refuse look-around and back-references, as Go does.
func isPortablePattern(pattern string) bool {
	_, err := regexp.Compile(pattern)
	return err == nil && !unportableSyntax.MatchString(pattern)
}

// describe adds a paragraph to a schema's description.
func describe(node Object, paragraph string) {
	node["description"] = JSON(paragraphs(node.String("description"), paragraph))
}

// lookUp returns what a reference points to within a schema, or nil.
func lookUp(root json.RawMessage, ref string) json.RawMessage {
	steps := strings.Split(ref, "/")
	if steps[0] != "#" {
		return nil
	}
	for _, step := range steps[1:] {
		if node, ok := AsObject(root); ok {
			root = node[unescapeStep(step)]
			continue
		}
		list := elements(root)
		i, err := strconv.Atoi(step)
		if err != nil || i < 0 || i >= len(list) {
			return nil
		}
		root = list[i]
	}
	return root
}
