package host_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"iter"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

// TestBeingAStdioServer is the MCP server that the test below starts.
func TestBeingAStdioServer(t *testing.T) {
	if os.Getenv("BE_A_SERVER") == "" {
		t.Skip("it runs only as a child process")
	}
	server := sdk.NewServer(&sdk.Implementation{Name: "local"}, nil)
	addMCPTool(server, "read", true)
	require.NoError(t, server.Run(t.Context(), &sdk.StdioTransport{}))
}

// processesWith counts those that have a word in their command line.
func processesWith(word string) (n int) {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range paths {
		if line, _ := os.ReadFile(path); bytes.Contains(line, []byte(word)) {
			n++
		}
	}
	return n
}

const busyConfig = `
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
tools:
  page: {http: {url: "%s"}, idempotent: true}
  unserved: {subject: nobody.listens, idempotent: true, timeout: 1h}
mcp:
  remote: {url: "%s"}
  local: {command: "%s", args: [-test.run=TestBeingAStdioServer, server-%s], env: {BE_A_SERVER: "1"}}
  broken: {command: "false"}
agents:
  default:
    model: main/m
    max_running: 20
    wait_on: [shop.shipped]
    auto_approve: [exec_async]
    permissions: {tools: {allow: ["*"]}, mcps: {allow: ["*"]}, skills: {allow: ["*"]}}
`

// It is not parallel, since it looks at every goroutine. The servers that the host
// spoke to stay up, so a connection that it left open shows.
func TestCloseLeavesNoGoroutineOrProcess(t *testing.T) {
	mark := rand.Text()
	r := &rig{t: t, ctx: keeltest.Context(t), dir: t.TempDir()}
	r.model = keeltest.NewModel(t, func(req keeltest.Request, reply *keeltest.Reply) {
		name, arguments, isCall := strings.Cut(req.Prompt(), " ")
		switch {
		case name == "think":
			reply.Text("hm")
			<-reply.Done()
		case isCall && req.Results() == nil:
			reply.Call(name, arguments)
		default:
			reply.Say("done")
		}
	})
	page := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer page.Close()
	_, remote, _ := mcpServer(t)
	r.writeSkill("event", "trigger: {type: event, event: shop.opened}", "x")
	r.writeSkill("hourly", "trigger: {type: schedule, cron: '0 0 1 1 *'}", "x")
	stuck := tool("stuck", func(ctx context.Context, _ tools.Call) (string, error) { <-ctx.Done(); return "", ctx.Err() }, tools.Idempotent())
	opts := r.options(fmt.Sprintf(busyConfig, page.URL, remote, os.Args[0], mark), host.Options{Tools: []tools.Tool{stuck}})
	opts.Data, opts.Listen = t.TempDir(), "127.0.0.1:0"
	before := goleak.IgnoreCurrent()

	h, err := host.Start(r.ctx, opts)
	require.NoError(t, err)
	defer h.Close()
	client := h.Client()
	stream := func(text string) iter.Seq2[events.Event, error] {
		return client.Stream(r.ctx, "", keel.Prompt{Text: text})
	}
	require.NoError(t, h.Conn().Publish("shop.opened", nil))
	keeltest.Await[events.LLMChunk](t, stream("think"))
	keeltest.Await[events.ApprovalRequested](t, stream("remote__write {}"))
	for _, waits := range []string{"stuck {}", "unserved {}", `sleep {"ms": 9999999}`, `wait_for_event {"subject": "shop.shipped"}`} {
		keeltest.Await[events.ToolCall](t, stream(waits))
	}
	for i, ends := range []string{"page {}", "remote__read {}", "local__read {}", `exec_async {"command": "sh -c 'sleep 999; :' task-` + mark + `"}`, "page {}"} {
		result := keeltest.All[events.ToolResult](keeltest.Collect(t, stream(ends)))[0]
		require.EqualValues(t, "ok", result.Status, result.Output)
		require.NoError(t, h.Tools().Add(constantTool(fmt.Sprint("extra", i), "")))
	}
	keeltest.Eventually(t, "the processes", func() bool { return processesWith("task-"+mark) > 0 && processesWith("server-"+mark) > 0 })
	following := make(chan error)
	go func() {
		_, err := client.Ask(r.ctx, "", keel.Prompt{Text: "think"})
		following <- err
	}()

	require.NoError(t, h.Close())
	assert.Zero(t, processesWith(mark))
	assert.Error(t, keeltest.Receive(t, "a caller to be let go", following))
	goleak.VerifyNone(t, before)
}
