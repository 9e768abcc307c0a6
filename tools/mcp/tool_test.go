package mcp

import (
	"maps"
	"slices"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
)

func decode[T any](t *testing.T, source string) (value T) {
	require.NoError(t, decodeExactly([]byte(source), &value))
	if reply, ok := any(value).(*sdk.CallToolResult); ok { // As a call does.
		reply.StructuredContent = decode[object](t, source)["structuredContent"]
	}
	return value
}

func TestToolPrefix(t *testing.T) {
	for server, want := range map[string]string{
		"my-files": "my-files__", "example.com/a b": "example_com_a_b__", "a__b_": "a_b__", "1password": "_1password__",
		"agent": "", "": "", "日本": "",
	} {
		prefix, err := toolPrefix(server)
		assert.Equal(t, want, prefix)
		assert.Equal(t, want == "", err != nil)
	}
}

func TestToolNamesArePortableDistinctAndStable(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		prefix, err := toolPrefix(rapid.StringMatching(`[1._-]{0,2}b[a.]{0,60}`).Draw(t, "server"))
		require.NoError(t, err)
		originals := rapid.SliceOfDistinct(rapid.StringMatching(`(x{70})?[a._/é]{1,2}`), rapid.ID).Draw(t, "tools")
		names := toolNames(prefix, originals)
		for original, name := range names {
			require.Regexp(t, `^[a-zA-Z_][a-zA-Z0-9_-]{0,63}$`, name)
			require.True(t, strings.HasPrefix(name, prefix))
			if strings.Trim(original, "a_") == "" {
				require.Equal(t, prefix+original, name)
			}
		}
		require.Len(t, slices.Compact(slices.Sorted(maps.Values(names))), len(originals))
		slices.Reverse(originals)
		require.Equal(t, names, toolNames(prefix, originals))
	})
}

func TestSchemasAreMended(t *testing.T) {
	const sound = `{"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "required": ["pattern"],
		"properties": {"pattern": {"pattern": "^a", "default": null, "enum": [{"required": true}]}, "required": true}}`
	for source, want := range map[string]string{
		sound:  sound,
		`null`: `{"type": "object", "properties": {}}`,
		`{"type": ["object", "null"], "$schema": "https://example.com/mine"}`:               `{"type": "object", "properties": {}}`,
		`{"properties": {"default": {"anyOf": [{"pattern": "^(?!x)", "required": true}]}}}`: `{"type": "object", "properties": {"default": {"anyOf": [{}]}}}`,
	} {
		mended := parameters(decode[object](t, source))
		assert.JSONEq(t, want, string(mended))
		_, err := expr.CompileSchema(mended)
		assert.NoError(t, err)
	}
}

func TestResults(t *testing.T) {
	for source, want := range map[string]string{
		`"content": [], "structuredContent": {"a": "<b>"}`:                                     `{"a":"<b>"}`,
		`"content": [{"type": "text", "text": "{ \"a\": 1 }"}], "structuredContent": {"a": 1}`: `{ "a": 1 }`,
		`"content": [{"type": "text", "text": "hi"}], "structuredContent": {"result": "hi"}`:   "hi",
		`"content": [{"type": "text", "text": "Found"}], "structuredContent": {"ids": [1]}`:    "Found\n" + `{"ids":[1]}`,
		`"content": [{"type": "image", "mimeType": "image/svg+xml", "data": "AAAA"}]`:          "[image/svg+xml, 3 bytes, which cannot be shown]",
		`"content": [{"type": "audio", "mimeType": "audio/wav", "data": "AAAA"}]`:              "[audio/wav, 3 bytes, which cannot be shown]",
		`"content": [{"type": "resource_link", "name": "a", "uri": "x://a"}]`:                  "[a](x://a)",
		`"content": [{"type": "resource", "resource": {"uri": "x://a", "text": "body"}}]`:      "[x://a]\nbody",
	} {
		r, err := result(decode[*sdk.CallToolResult](t, "{"+source+"}"))
		require.NoError(t, err)
		assert.Equal(t, want, r.Output)
		assert.Empty(t, r.Attachments)

		_, err = result(decode[*sdk.CallToolResult](t, `{"isError": true, `+source+"}"))
		assert.EqualError(t, err, want)
	}

	r, err := result(decode[*sdk.CallToolResult](t,
		`{"content": [{"type": "resource", "resource": {"uri": "x://a", "mimeType": "image/png", "blob": "AAAA"}}]}`))
	require.NoError(t, err)
	assert.Equal(t, []events.Attachment{{Name: "x://a", MediaType: "image/png", Data: []byte{0, 0, 0}}}, r.Attachments)
}
