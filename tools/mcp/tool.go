package mcp

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
)

// tool finds its server by name at each call, so that it outlives a restart, and
// the server's replacement.
type tool struct {
	origin *server
	// original is the server's own name for it.
	original string
	spec     events.ToolSpec
}

// newTools wraps the tools that a server offers, except those that its config leaves out.
func (s *server) newTools(offered []*sdk.Tool) []*tool {
	byName := map[string]*sdk.Tool{}
	for _, t := range offered {
		if t != nil && t.Name != "" && s.includes(t.Name) {
			byName[t.Name] = t
		}
	}
	originals := slices.Sorted(maps.Keys(byName))
	names := toolNames(s.prefix, originals)
	var all []*tool
	for _, original := range originals {
		t := byName[original]
		hints := cmp.Or(t.Annotations, &sdk.ToolAnnotations{})
		schema, _ := t.InputSchema.(json.RawMessage) // As listPage left it.
		all = append(all, &tool{origin: s, original: original, spec: events.ToolSpec{
			Name: names[original], Description: cmp.Or(t.Description, t.Title), Parameters: schema,
			Server: s.name, Timeout: s.timeout, OnHost: s.url == nil,
			Sensitive: !hints.ReadOnlyHint, Idempotent: hints.ReadOnlyHint || hints.IdempotentHint,
		}})
	}
	return all
}

func (t *tool) Spec() events.ToolSpec { return t.spec }

// Providers refuse a whole request if one tool's name is longer, or has other characters.
const (
	maxName   = 64
	maxPrefix = 32
)

var (
	unportable        = regexp.MustCompile(`[^a-zA-Z0-9_-]`)
	doubleUnderscores = regexp.MustCompile(`__+`)
)

// toolPrefix returns "<server>__". Its only double underscore is the last, so
// servers with different prefixes never give two tools one name.
func toolPrefix(server string) (string, error) {
	name := strings.Trim(doubleUnderscores.ReplaceAllString(unportable.ReplaceAllString(server, "_"), "_"), "_")
	switch {
	case name == "":
		return "", errors.New("its name needs an ASCII letter or a digit")
	case name == "agent":
		return "", errors.New("that name is taken by the tools that call sub-agents")
	case name[0] == '-' || name[0] >= '0' && name[0] <= '9':
		name = "_" + name
	}
	if len(name) > maxPrefix {
		name = withHash(name, server, maxPrefix)
	}
	return name + "__", nil
}

// toolNames maps a server's own names to portable ones, whatever their order. A
// name that is portable already is kept; others get a hash only if they need one.
func toolNames(prefix string, originals []string) map[string]string {
	plain := func(original string) string { return prefix + unportable.ReplaceAllString(original, "_") }
	claims := map[string]int{}
	for _, original := range originals {
		claims[plain(original)]++
	}
	names := map[string]string{}
	for _, original := range originals {
		name := plain(original)
		if len(name) > maxName || claims[name] > 1 && name != prefix+original {
			name = withHash(name, original, maxName)
		}
		names[original] = name
	}
	return names
}

func withHash(name, original string, limit int) string {
	sum := sha256.Sum256([]byte(original))
	suffix := fmt.Sprintf("-%x", sum[:4])
	return name[:min(len(name), limit-len(suffix))] + suffix
}

// object is a JSON object, as the SDK decodes one.
type object = map[string]any

// parameters repairs the mistakes that servers commonly make in a schema, for which a provider would refuse
// every request. A repair only loosens the schema, and the server still checks its own arguments.
func parameters(inputSchema any) json.RawMessage {
	root, _ := inputSchema.(object)
	if root == nil {
		root = object{}
	}
	repairSchema(root)
	if _, several := root["type"].([]any); several || root["type"] == nil {
		root["type"] = "object"
	}
	if root["properties"] == nil {
		root["properties"] = object{} // Some providers require it.
	}
	encoded, _ := json.Marshal(root) // It was decoded from JSON.
	if _, err := expr.CompileSchema(encoded); err != nil {
		delete(root, "$schema") // It may name an unknown dialect, or the wrong one.
		encoded, _ = json.Marshal(root)
	}
	return encoded
}

func repairSchema(node any) {
	switch node := node.(type) {
	case []any:
		for _, item := range node {
			repairSchema(item)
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
					repairSchema(child)
				}
			case keyword != "enum":
				repairSchema(value)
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

// viewable is the kinds of image that models take. Another would fail every later request.
var viewable = []string{"image/png", "image/jpeg", "image/gif", "image/webp"}

// result turns a reply into text and images, with a line in place of what is neither.
func result(reply *sdk.CallToolResult) (tools.Result, error) {
	var r tools.Result
	var parts []string
	binary := func(name, mediaType string, data []byte) string {
		label := strings.TrimSpace(name + " " + mediaType)
		if !slices.Contains(viewable, mediaType) || len(data) == 0 {
			return fmt.Sprintf("[%s, %d bytes, which cannot be shown]", label, len(data))
		}
		r.Attachments = append(r.Attachments, events.Attachment{Name: name, MediaType: mediaType, Data: data})
		return fmt.Sprintf("[%s, %d bytes]", label, len(data))
	}
	for _, content := range reply.Content {
		switch c := content.(type) {
		case *sdk.TextContent:
			parts = append(parts, c.Text)
		case *sdk.ImageContent:
			parts = append(parts, binary("", c.MIMEType, c.Data))
		case *sdk.AudioContent:
			parts = append(parts, binary("", c.MIMEType, c.Data))
		case *sdk.ResourceLink:
			parts = append(parts, strings.TrimSpace(fmt.Sprintf("[%s](%s) %s", cmp.Or(c.Title, c.Name), c.URI, c.Description)))
		case *sdk.EmbeddedResource:
			if resource := c.Resource; resource != nil && resource.Blob != nil {
				parts = append(parts, binary(resource.URI, resource.MIMEType, resource.Blob))
			} else if resource != nil {
				parts = append(parts, "["+resource.URI+"]\n"+resource.Text)
			}
		}
	}
	if reply.StructuredContent != nil && !repeats(reply, parts) {
		parts = append(parts, encode(reply.StructuredContent))
	}
	r.Output = strings.Join(parts, "\n")
	if reply.IsError {
		return tools.Result{}, errors.New(cmp.Or(r.Output, "the tool failed, and gave no reason"))
	}
	return r, nil
}

// repeats reports whether the structured content is only the other content again:
// as JSON, or wrapped in an object with one key.
func repeats(reply *sdk.CallToolResult, parts []string) bool {
	forms := []any{reply.StructuredContent}
	if wrapper, _ := reply.StructuredContent.(object); len(wrapper) == 1 {
		for _, value := range wrapper {
			forms = append(forms, value)
		}
	}
	for _, part := range slices.Concat(parts, []string{encode(reply.Content)}) {
		var decoded any
		isJSON := json.Valid([]byte(part))
		if isJSON {
			_ = decodeExactly([]byte(part), &decoded)
		}
		if slices.ContainsFunc(forms, func(form any) bool { return form == part || isJSON && reflect.DeepEqual(form, decoded) }) {
			return true
		}
	}
	return false
}

func encode(value any) string {
	encoded, _ := text.JSON(value) // It was decoded from JSON.
	return string(encoded)
}
