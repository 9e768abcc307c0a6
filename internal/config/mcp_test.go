package config

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/tools/mcp"
)

func TestPastedMCPEntries(t *testing.T) {
	for entry, want := range map[string]mcp.Config{
		`{"command": "npx", "args": ["-y", "x"], "autoApprove": []}`: {Command: "npx", Args: []string{"-y", "x"}},
		`{"serverUrl": "u", "enabled": false}`:                       {URL: "u", Disabled: true},
		`{"httpUrl": "u"}`:                                           {URL: "u", Type: "http"},
		`{"transportType": "sse", "url": "u"}`:                       {URL: "u", Type: "sse"},
		`{"excludeTools": ["a"], "disabledTools": ["b"]}`:            {ExcludeTools: []string{"a", "b"}},
		`{"includeTools": []}`:                                       {IncludeTools: []string{}},
		`{"timeout": "30s"}`:                                         {Timeout: 30 * time.Second},
		`{"timeout": "30"}`:                                          {Timeout: 30 * time.Second},
		`{"timeout": 30000}`:                                         {Timeout: 30 * time.Second},
		`{"timeout": 0.5}`:                                           {Timeout: 500 * time.Millisecond},
		`{"timeout": null}`:                                          {},
		`{"timeout": ""}`:                                            {},
	} {
		var requested MCPServer
		require.NoError(t, json.Unmarshal([]byte(entry), &requested), entry)
		assert.Equal(t, want, requested.Config(), entry)
		f, err := Inspect("keel.yaml", []byte("mcp:\n  m: "+entry), nil)
		require.NoError(t, err, entry)
		assert.Equal(t, want, f.MCP["m"].Config(), entry)
	}
}

func TestAWrongMCPTimeout(t *testing.T) {
	for _, entry := range []string{`{"timeout": "soon"}`, `{"timeout": -1}`} {
		assert.ErrorContains(t, json.Unmarshal([]byte(entry), &MCPServer{}), "not a duration")
		_, err := Inspect("keel.yaml", []byte("mcp:\n  m: "+entry), nil)
		assert.ErrorContains(t, err, "keel.yaml:2: mcp.m.timeout: the timeout")
	}
}
