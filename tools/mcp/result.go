package mcp

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
)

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
	if r.Output = strings.Join(parts, "\n"); reply.IsError {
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
		isJSON := json.Unmarshal([]byte(part), &decoded) == nil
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
