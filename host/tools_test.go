package host_test

import (
	"bytes"
	"context"
	"encoding/base64"
	"fmt"
	"image"
	"image/png"
	"io"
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
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/host/toolserver"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/mcp"
	"github.com/keel-agents/keel/tools/shell"
)

// offered returns the tools that a new run of an agent is shown.
func (r *rig) offered(agent string) []string {
	r.ask(agent, "cwd {}")
	requests := r.model.Requests()
	return requests[len(requests)-1].Tools
}

func TestTheDefaultAgentHasEveryBuiltInTool(t *testing.T) {
	r := newRig(t, obeying)
	r.start(1, oneAgent)
	assert.ElementsMatch(t, strings.Fields(`cwd read_file write_file edit batch_edit ls glob find_text exists mkdir rm rename copy
		download_file exec exec_async task_output task_stop sleep todo`), r.offered("default"))
}

func TestAConfiguredToolShadowsABuiltInAndCanBeHTTP(t *testing.T) {
	r := newRig(t, obeying)
	shop := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		fmt.Fprint(w, req.Method, " ", req.URL.EscapedPath(), " ", string(body))
	}))
	t.Cleanup(shop.Close)
	r.start(1, oneAgent+`
tools:
  sleep:
    http: {method: POST, url: "`+shop.URL+`/rooms/{{ args.id }}"}
    parameters: {type: object, properties: {id: {type: string}, guest: {type: string}}, required: [id, guest]}
    bind: {guest: session}
`)
	assert.Equal(t, `POST /rooms/a%2Fb {"id":"a/b","guest":"ann"}`, r.ask("default.ann", `sleep {"id":"a/b"}`).Output)
}

type painter struct {
	providers.Func
	picture []byte
}

func (p painter) GenerateImage(context.Context, string, string) (events.Attachment, error) {
	return events.Attachment{MediaType: "image/png", Data: p.picture}, nil
}

func TestImageToolsExistOnlyForModelsThatCanUseThem(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if strings.Contains(req.Prompt(), "image_url") {
			reply.Say("I see it.")
		} else {
			obeying(req, reply)
		}
	})
	var picture bytes.Buffer
	require.NoError(t, png.Encode(&picture, image.NewGray(image.Rect(0, 0, 2, 2))))
	r.startWith(oneAgent+`
  artist:
    model: eyes
    image_model: brush/any
    auto_approve: [generate_image]
    permissions: {tools: {allow: ["*"]}}
models:
  eyes: {provider: main, vision: true}
`, host.Options{Providers: []providers.Service{{Name: "brush", Provider: painter{picture: picture.Bytes()}}}})

	assert.NotSubset(t, r.offered("default"), []string{"view_image"})
	assert.NotSubset(t, r.offered("default"), []string{"generate_image"})
	r.ask("artist", `generate_image {"prompt":"a cat","path":"cat.png"}`)
	assert.Equal(t, "I see it.", r.ask("artist", `view_image {"path":"cat.png"}`).Output)
	requests := r.model.Requests()
	assert.Contains(t, requests[len(requests)-1].Prompt(), base64.StdEncoding.EncodeToString(picture.Bytes()))
}

func TestToolsOfAnotherProcessAppearAndDisappear(t *testing.T) {
	r := newRig(t, obeying)
	r.start(1, oneAgent+"    approve: [remote]\n")
	assert.NotContains(t, r.offered("default"), "remote")
	serve := func() *toolserver.Server {
		server, err := toolserver.Start(r.ctx, r.server.Connect(t), toolserver.Options{Tools: []tools.Tool{mirror("remote")}})
		require.NoError(t, err)
		return server
	}

	server := serve()
	keeltest.Eventually(t, "the tool to appear", func() bool { return slices.Contains(r.offered("default"), "remote") })
	listed, err := r.client.Tools(r.ctx)
	require.NoError(t, err)
	assert.True(t, slices.ContainsFunc(listed, func(tool keel.Tool) bool { return tool.Name == "remote" }))
	served, stranded := r.prompt(keel.Prompt{Text: `remote {"n":1}`}), r.prompt(keel.Prompt{Text: `remote {"n":2}`})
	r.awaitApprovals(2)

	// A call waits through a restart of its process.
	server.Stop(r.ctx)
	require.NoError(t, r.client.Approve(r.ctx, served, keel.Verdict{}))
	keeltest.Await[events.ToolCall](t, r.follow(served))
	server = serve()
	assert.JSONEq(t, `{"n":1}`, r.collect(served).Ended().Output)

	// It does not wait for ever.
	server.Stop(r.ctx)
	require.NoError(t, r.client.Approve(r.ctx, stranded, keel.Verdict{}))
	assert.Contains(t, r.collect(stranded).Ended().Output, "no process serves the tool any more")
	assert.NotContains(t, r.offered("default"), "remote")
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
	r := newRig(t, obeying)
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

	assert.Equal(t, []string{"notes__read", "notes__write"}, r.offered("reader"))
	assert.NotContains(t, r.offered("default"), "notes__read", `tools: "*" allows no MCP server`)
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
	r := newRig(t, obeying)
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
	assert.Empty(t, r.offered("default"))
	require.ErrorContains(t, r.client.RemoveMCP(r.ctx, "a"), "no such MCP server")
}

func TestTheRealNPMServersAsAnotherClientWouldListThem(t *testing.T) {
	bin := os.Getenv("KEEL_TEST_MCP")
	if bin == "" {
		t.Skip("needs the npm servers' node_modules/.bin in KEEL_TEST_MCP; .ci/run installs them")
	}
	r := newRig(t, obeying)
	note := r.write("notes.txt", "buy milk")
	r.start(1, strings.Replace(oneAgent, `tools: {allow`, "mcps: {allow", 1)+fmt.Sprintf(`
mcp: {
  "files": {"command": %q, "args": ["."]},
  "everything": {"type": "stdio", "command": %q, "args": ["stdio"], "env": {}}
}`, filepath.Join(bin, "mcp-server-filesystem"), filepath.Join(bin, "mcp-server-everything")))
	keeltest.Eventually(t, "both servers", func() bool {
		return slices.Contains(r.offered("default"), "everything__echo") && slices.Contains(r.offered("default"), "files__write_file")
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

func TestCommandsDoNotReadTheConfig(t *testing.T) {
	if err := shell.CheckSandbox(events.ExecSpec{}); err != nil {
		t.Skip("needs the full sandbox: ", err)
	}
	r := newRig(t, obeying)
	config := oneAgent + "    auto_approve: [exec]\n"
	r.start(1, config)
	const look = `exec {"command":"cat keel.yaml && echo size $(wc -c < keel.yaml)"}`
	assert.Contains(t, r.ask("default", look).Output, "size 0")
	r.options(strings.Replace(config, "0s", "0s, api_key: sk-written-out", 1), host.Options{})
	assert.NotContains(t, r.ask("default", look).Output, "sk-written-out")
}
