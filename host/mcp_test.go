package host_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools/mcp"
)

func serverStates(h *host.Host) string {
	var states []string
	for _, status := range h.MCPServers() {
		states = append(states, fmt.Sprint(status.Name, ":", status.State))
	}
	return strings.Join(states, " ")
}

func TestRequestsToChangeMCPServersOutlastARestart(t *testing.T) {
	r := newRig(t, callsFromPrompt)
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
	keeltest.Eventually(t, "the superseded request to be dropped", func() bool { return r.streamsWith("KEEL_MCP.added") == nil })
	restart(oneAgent)
	assert.Equal(t, "replaced:up", serverStates(h))
}

func TestAnAddedMCPServerThatCannotStartStopsNoHost(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	_, url, _ := mcpServer(t)
	r.write(".env", "NOTES_KEY=s3cret")
	first := r.startWith(oneAgent, host.Options{})
	_, err := r.client.AddMCP(r.ctx, "notes", []byte(`{"url":"`+url+`","headers":{"X-Key":"${env:NOTES_KEY}"}}`))
	require.NoError(t, err)
	assert.Empty(t, r.streamsWith("s3cret"))
	require.NoError(t, first.Close())

	r.write(".env", "")
	assert.Empty(t, serverStates(r.startWith(oneAgent, host.Options{})))
	require.NoError(t, r.client.RemoveMCP(r.ctx, "notes"))
	assert.Empty(t, r.streamsWith("KEEL_MCP.notes"))
}

// mcpServer has a tool that only reads and one that writes, and can be taken down.
func mcpServer(t *testing.T) (server *sdk.Server, url string, down *atomic.Bool) {
	server, down = sdk.NewServer(&sdk.Implementation{Name: "notes"}, nil), &atomic.Bool{}
	addMCPTool(server, "read", true)
	addMCPTool(server, "write", false)
	handler := sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server }, nil)
	web := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if down.Load() {
			http.Error(w, "down", http.StatusServiceUnavailable)
		} else {
			handler.ServeHTTP(w, req)
		}
	}))
	t.Cleanup(func() { web.CloseClientConnections(); web.Close() })
	return server, web.URL, down
}

func addMCPTool(server *sdk.Server, name string, readOnly bool) {
	sdk.AddTool(server, &sdk.Tool{Name: name, Annotations: &sdk.ToolAnnotations{ReadOnlyHint: readOnly}},
		func(context.Context, *sdk.CallToolRequest, struct{}) (*sdk.CallToolResult, any, error) {
			return &sdk.CallToolResult{Content: []sdk.Content{&sdk.TextContent{Text: "did " + name}}}, nil, nil
		})
}

func TestMCPServersAreADimensionOfTheirOwn(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	server, url, _ := mcpServer(t)
	_, flakyURL, down := mcpServer(t)
	down.Store(true)
	config := oneAgent + `
  reader:
    model: main/m
    permissions: {mcps: {deny: [billing]}}
mcp:
  notes: {type: http, url: "` + url + `"}
  billing: {url: "` + url + `"}
  flaky: {url: "` + flakyURL + `"}
  broken: {command: keel-no-such-program}
`
	r.startWith(config, host.Options{Roles: []host.Role{host.RoleTools}})
	r.startWith(config, host.Options{Roles: []host.Role{host.RoleAgents}})

	assert.Equal(t, []string{"notes__read", "notes__write"}, r.toolsOffered("reader"))
	assert.NotContains(t, r.toolsOffered("default"), "notes__read", `tools: "*" allows no MCP server`)
	assert.Regexp(t, `^did read\|You are not permitted.*\|.*its MCP server, flaky, is down`, r.ask("reader", "notes__read {}\nbilling__read {}\nflaky__read {}").Output)
	_, err := r.client.Prompt(r.ctx, "reader", keel.Prompt{Text: "notes__write {}"})
	require.NoError(t, err)
	assert.Equal(t, "notes__write", r.awaitApprovals(1)[0].Name)

	down.Store(false)
	addMCPTool(server, "search", true)
	keeltest.Eventually(t, "the new tools", func() bool {
		return r.ask("reader", "flaky__read {}\nnotes__search {}").Output == "did read|did search"
	})
}

func TestMCPServersComeAndGoWhileRunning(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	_, url, _ := mcpServer(t)
	h := r.startWith(strings.Replace(oneAgent, `tools: {allow`, "mcps: {allow", 1), host.Options{})

	status, err := r.client.AddMCP(r.ctx, "a", []byte(`{"url":"`+url+`"}`))
	require.NoError(t, err)
	assert.True(t, status.Up())
	_, err = h.AddMCP(r.ctx, "b", mcp.Config{URL: url})
	require.NoError(t, err)
	assert.Equal(t, "did read|did read", r.ask("default", "a__read {}\nb__read {}").Output)
	_, err = r.client.AddMCP(r.ctx, "c", []byte(`{"uri":"x"}`))
	require.ErrorContains(t, err, "uri")

	require.NoError(t, r.client.RemoveMCP(r.ctx, "a"))
	listed, err := r.client.MCPServers(r.ctx)
	require.NoError(t, err)
	assert.Equal(t, []keel.MCPServer{{ServerStatus: h.MCPServers()[0], Host: "local"}}, listed)
	require.NoError(t, h.RemoveMCP("b"))
	assert.Empty(t, r.toolsOffered("default"))
	require.ErrorContains(t, r.client.RemoveMCP(r.ctx, "a"), "no such MCP server")
}

func TestTheRealNPMServersAsAnotherClientWouldListThem(t *testing.T) {
	bin := os.Getenv("KEEL_TEST_MCP")
	if bin == "" {
		t.Skip("needs the npm servers' node_modules/.bin in KEEL_TEST_MCP; .ci/run installs them")
	}
	r := newRig(t, callsFromPrompt)
	note := r.write("notes.txt", "buy milk")
	r.start(1, strings.Replace(oneAgent, `tools: {allow`, "mcps: {allow", 1)+fmt.Sprintf(`
mcp: {
  "files": {"command": %q, "args": ["."]},
  "everything": {"type": "stdio", "command": %q, "args": ["stdio"], "env": {}}
}`, filepath.Join(bin, "mcp-server-filesystem"), filepath.Join(bin, "mcp-server-everything")))
	keeltest.Eventually(t, "both servers", func() bool {
		return slices.Contains(r.toolsOffered("default"), "everything__echo") && slices.Contains(r.toolsOffered("default"), "files__write_file")
	})

	assert.Regexp(t, `buy milk.*\|Echo: hi`, r.ask("default", fmt.Sprintf("files__read_text_file {\"path\":%q}\neverything__echo {\"message\":\"hi\"}", note)).Output)
	run := r.prompt(keel.Prompt{Text: fmt.Sprintf(`files__write_file {"path":%q,"content":"done"}`, note)})
	r.awaitApprovals(1)
	require.NoError(t, r.client.Approve(r.ctx, run, keel.Verdict{}))
	r.collect(run)
	written, err := os.ReadFile(note)
	require.NoError(t, err)
	assert.Equal(t, "done", string(written))
}
