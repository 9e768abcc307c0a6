package mcp_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/tools/mcp"
)

func npmServer(t *testing.T, name string, args ...string) mcp.Config {
	bin := os.Getenv("KEEL_TEST_MCP")
	if bin == "" {
		t.Skip("set KEEL_TEST_MCP to a node_modules/.bin that has @modelcontextprotocol/server-" + name)
	}
	t.Parallel()
	return mcp.Config{Command: filepath.Join(bin, "mcp-server-"+name), Args: args}
}

func TestServerFilesystem(t *testing.T) {
	config := npmServer(t, "filesystem", ".")
	r := newRig(t)
	assert.Len(t, r.up(config).Tools, 14)
	write, read := r.tool("s__write_file"), r.tool("s__read_text_file")
	assert.True(t, write.Spec().Sensitive)
	assert.False(t, read.Spec().Sensitive)

	r.call(write, `{"path": "a.png", "content": "héllo"}`)
	assert.FileExists(t, filepath.Join(r.dir, "a.png"))
	assert.Equal(t, "héllo", r.call(read, `{"path": "a.png"}`))
	assert.Equal(t, "[image/png, 6 bytes]", r.call(r.tool("s__read_media_file"), `{"path": "a.png"}`))
	_, err := r.try(read, fmt.Sprintf(`{"path": %q}`, filepath.Join(t.TempDir(), "outside")))
	assert.ErrorContains(t, err, "Access denied")
}

func TestServerEverything(t *testing.T) {
	config := npmServer(t, "everything")
	r := newRig(t)
	assert.GreaterOrEqual(t, len(r.up(config).Tools), 12)
	assert.Contains(t, r.call(r.tool("s__get-sum"), `{"a": 2, "b": 40}`), "42")
	assert.Regexp(t, `^\{[^\n]*"temperature"[^\n]*\}$`, r.call(r.tool("s__get-structured-content"), `{"location": "Chicago"}`))
	assert.Contains(t, r.call(r.tool("s__get-resource-links"), `{"count": 1}`), "](demo://")
	assert.Contains(t, r.call(r.tool("s__get-resource-reference"), `{}`), "[demo://")

	result, err := r.try(r.tool("s__get-tiny-image"), "{}")
	require.NoError(t, err)
	require.Len(t, result.Attachments, 1)
	assert.Equal(t, "\x89PNG", string(result.Attachments[0].Data[:4]))

	_, err = r.try(r.tool("s__get-sum"), `{"a": "two"}`)
	assert.ErrorContains(t, err, "Invalid arguments")

	r.call(r.tool("s__toggle-simulated-logging"), "{}") // From here on it outlives its input.
	require.NoError(t, r.Remove("s"))
}
