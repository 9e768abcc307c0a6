package mcp

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTransports(t *testing.T) {
	const url = "https://example.com"
	for _, c := range []struct {
		config Config
		want   []string
	}{
		{Config{Command: "x"}, []string{transportStdio}},
		{Config{Command: "x", Type: "stdio"}, []string{transportStdio}},
		{Config{URL: url}, []string{transportHTTP, transportSSE}},
		{Config{URL: url, Type: "streamable-http"}, []string{transportHTTP}},
		{Config{URL: url, Type: "streamableHttp"}, []string{transportHTTP}},
		{Config{URL: url, Type: "sse"}, []string{transportSSE}},
	} {
		s, err := settingsOf(c.config, nil)
		require.NoError(t, err, c.config)
		assert.Equal(t, c.want, s.transports, c.config)
		assert.Equal(t, time.Minute, s.timeout)
	}
}

func TestWrongConfigs(t *testing.T) {
	for _, c := range []struct {
		config Config
		want   string
	}{
		{Config{}, "either a command or a url"},
		{Config{Command: "x", URL: "https://example.com"}, "either a command or a url"},
		{Config{Command: "x", Type: "http"}, "is stdio"},
		{Config{URL: "https://example.com", Type: "ws"}, "is http or sse"},
		{Config{URL: "example.com/hunter2"}, "the url must be"},
		{Config{Command: "x", Timeout: -1}, "negative"},
		{Config{Command: "x", Args: []string{"${env:MISSING}"}}, "MISSING is not set"},
	} {
		_, err := settingsOf(c.config, nil)
		require.ErrorContains(t, err, c.want)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}

func TestVariables(t *testing.T) {
	s, err := settingsOf(Config{Command: "x", Env: map[string]string{
		"a": "$KEY", "b": "Bearer $KEY", "c": "<${env:KEY}>", "password": "pa$KEY", "unset": "$OTHER",
	}}, map[string]string{"KEY": "k"})
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"a": "k", "b": "Bearer k", "c": "<k>", "password": "pa$KEY", "unset": "$OTHER"}, s.env)
}

func TestSecretsAreStruckOut(t *testing.T) {
	s, err := settingsOf(Config{
		Command: "x", Env: map[string]string{"A": "secret1", "DEBUG": "1"}, Headers: map[string]string{"B": "Bearer secret2"},
		Args: []string{"--api-key", "secret3", "--token=secret4", "db://u:secret5@host", "./server.js"},
	}, nil)
	require.NoError(t, err)
	assert.Equal(t, "[redacted] [redacted] [redacted] [redacted] [redacted] [redacted] 1 ./server.js",
		s.redactor(map[string]string{"MY_KEY": "secret6"}).Replace("secret1 secret2 secret3 secret4 db://u:secret5@host secret6 1 ./server.js"))
}
