package config

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestASecretCountsWhereverItIsWrittenOut(t *testing.T) {
	for source, want := range map[string]bool{
		`providers: {a: {api_key: "${KEY}"}}`:                                   false,
		`providers: {a: {api_key: "${KEY:-sk-1}"}}`:                             true,
		`providers: {a: {base_url: "${URL:-http://localhost:1/v1}"}}`:           false,
		`providers: {a: {base_url: "https://me:hush@example.com"}}`:             true,
		`providers: {a: {base_url: "https://me:${KEY}@example.com"}}`:           false,
		`mcp: {a: {url: "https://example.com?api_key=hush"}}`:                   true,
		`mcp: {a: {url: "https://example.com", headers: {A: "Bearer ${KEY}"}}}`: false,
		`mcp: {a: {command: x, args: [--token, hush]}}`:                         true,
		`mcp: {a: {command: x, args: [-y, "@scope/server"]}}`:                   false,
		"# api_key: sk-1":   true,
		"# api_key: ${KEY}": false,
	} {
		f, err := Load(write(t, "keel.yaml", source), Env{"KEY": "k"})
		require.NoError(t, err)
		assert.Equal(t, want, f.HoldsSecret, source)
	}
}
