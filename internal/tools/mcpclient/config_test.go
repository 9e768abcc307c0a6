package mcpclient

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/tools/mcp"
)

func TestPastedEntries(t *testing.T) {
	for entry, want := range map[string][]string{
		`{"command": "npx", "args": ["-y", "x"], "autoApprove": []}`: {viaStdio},
		`{"type": "stdio", "command": "x"}`:                          {viaStdio},
		`{"url": "https://example.com"}`:                             {viaHTTP, viaSSE},
		`{"serverUrl": "https://example.com"}`:                       {viaHTTP, viaSSE},
		`{"httpUrl": "https://example.com"}`:                         {viaHTTP},
		`{"type": "streamable-http", "url": "https://example.com"}`:  {viaHTTP},
		`{"type": "streamableHttp", "url": "https://example.com"}`:   {viaHTTP},
		`{"transportType": "sse", "url": "https://example.com"}`:     {viaSSE},
	} {
		s, err := settingsOf(decode[mcp.Config](t, entry), nil)
		require.NoError(t, err, entry)
		assert.Equal(t, want, s.transports, entry)
	}
}

func TestWrongEntries(t *testing.T) {
	for entry, want := range map[string]string{
		`{}`: "either a command or a url",
		`{"command": "x", "url": "https://example.com"}`: "either a command or a url",
		`{"command": "x", "type": "http"}`:               "is stdio",
		`{"url": "https://example.com", "type": "ws"}`:   "is http or sse",
		`{"url": "example.com/hunter2"}`:                 "the url must be",
		`{"command": "x", "timeout": "soon"}`:            "not a duration",
		`{"command": "x", "timeout": -1}`:                "not a duration",
		`{"command": "x", "args": ["${env:MISSING}"]}`:   "MISSING is not set",
	} {
		_, err := settingsOf(decode[mcp.Config](t, entry), nil)
		require.ErrorContains(t, err, want, entry)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}

func TestTimeouts(t *testing.T) {
	for source, want := range map[string]time.Duration{
		`"30s"`: 30 * time.Second, `30`: 30 * time.Second, `"30"`: 30 * time.Second, `30000`: 30 * time.Second,
		`0.5`: 500 * time.Millisecond, `0`: time.Minute, `null`: time.Minute, `""`: time.Minute,
	} {
		got, err := durationOf(decode[mcp.Timeout](t, source))
		require.NoError(t, err, source)
		assert.Equal(t, want, got, source)
	}
}

func TestVariables(t *testing.T) {
	s, err := settingsOf(mcp.Config{Command: "x", Env: map[string]string{
		"a": "$KEY", "b": "Bearer $KEY", "c": "<${env:KEY}>", "password": "pa$KEY", "unset": "$OTHER",
	}}, map[string]string{"KEY": "k"})
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"a": "k", "b": "Bearer k", "c": "<k>", "password": "pa$KEY", "unset": "$OTHER"}, s.env)
}

func TestSecretsAreStruckOut(t *testing.T) {
	s, err := settingsOf(mcp.Config{
		Command: "x", Env: map[string]string{"A": "secret1", "DEBUG": "1"}, Headers: map[string]string{"B": "Bearer secret2"},
		Args: []string{"--api-key", "secret3", "--token=secret4", "db://u:secret5@host", "./server.js"},
	}, nil)
	require.NoError(t, err)
	assert.Equal(t, "[redacted] [redacted] [redacted] [redacted] [redacted] [redacted] 1 ./server.js",
		s.redactor(map[string]string{"MY_KEY": "secret6"}).Replace("secret1 secret2 secret3 secret4 db://u:secret5@host secret6 1 ./server.js"))
}
