package host_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

func serverStates(h *host.Host) string {
	var states []string
	for _, status := range h.MCPServers() {
		states = append(states, fmt.Sprint(status.Name, ":", status.State))
	}
	return strings.Join(states, " ")
}

func TestRequestsToChangeMCPServersOutlastARestart(t *testing.T) {
	r := newRig(t, obeying)
	_, url, _ := mcpServer(t)
	entry := []byte(`{"url":"` + url + `"}`)
	config := oneAgent + "mcp:\n  dropped: {url: " + url + "}\n  replaced: {url: " + url + ", disabled: true}\n"
	h := r.startWith(config, host.Options{})
	restart := func(config string) {
		require.NoError(t, h.Close())
		h = r.startWith(config, host.Options{})
	}
	for _, name := range []string{"added", "brief", "replaced"} {
		_, err := r.client.AddMCP(r.ctx, name, entry)
		require.NoError(t, err)
	}
	require.NoError(t, r.client.RemoveMCP(r.ctx, "brief"))
	require.NoError(t, r.client.RemoveMCP(r.ctx, "dropped"))
	restart(config)
	assert.Equal(t, "added:up replaced:up", serverStates(h))

	// A later edit of the config wins, and the request does not come back when that entry goes.
	restart(oneAgent + "mcp:\n  dropped: {url: " + url + ", timeout: 5s}\n  added: {url: " + url + ", disabled: true}\n")
	assert.Equal(t, "added:disabled dropped:up replaced:up", serverStates(h))
	keeltest.Eventually(t, "the superseded request to be dropped", func() bool { return r.traces("KEEL_MCP.added") == nil })
	restart(oneAgent)
	assert.Equal(t, "replaced:up", serverStates(h))
}

func TestAnAddedMCPServerThatCannotStartStopsNoHost(t *testing.T) {
	r := newRig(t, obeying)
	_, url, _ := mcpServer(t)
	r.write(".env", "NOTES_KEY=s3cret")
	first := r.startWith(oneAgent, host.Options{})
	_, err := r.client.AddMCP(r.ctx, "notes", []byte(`{"url":"`+url+`","headers":{"X-Key":"${env:NOTES_KEY}"}}`))
	require.NoError(t, err)
	assert.Empty(t, r.traces("s3cret"))
	require.NoError(t, first.Close())

	r.write(".env", "")
	assert.Empty(t, serverStates(r.startWith(oneAgent, host.Options{})))
	require.NoError(t, r.client.RemoveMCP(r.ctx, "notes"))
	assert.Empty(t, r.traces("KEEL_MCP.notes"))
}
