package mcp_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/mcp"
)

func TestToolsFollowTheirHints(t *testing.T) {
	r := newRig(t)
	config := program("sdk")
	config.Timeout, config.ExcludeTools = 45*time.Second, []string{"flood"}
	assert.Equal(t, events.ServerStatus{
		Name: "s", State: events.ServerUp, Transport: "stdio", Prefix: "s__",
		Tools: []string{"s__change", "s__crash", "s__daemon", "s__echo", "s__exact", "s__hang", "s__surroundings"},
	}, r.up(config))

	for name, want := range map[string]events.ToolSpec{
		"s__echo":  {Idempotent: true},
		"s__hang":  {Idempotent: true, Sensitive: true},
		"s__crash": {Sensitive: true},
	} {
		want.Name, want.Server, want.OnHost, want.Timeout = name, "s", true, 45*time.Second
		want.Parameters = []byte(`{"properties":{},"type":"object"}`)
		assert.Equal(t, want, r.tool(name).Spec())
	}
	assert.Equal(t, `{"id":12345678901234567890}`, r.call(r.tool("s__echo"), `{"id":12345678901234567890}`))
}

func TestAServerGetsOnlyItsOwnEnvironment(t *testing.T) {
	t.Setenv("PROCESS_KEY", "hunter2")
	r := newRig(t)
	config := program("sdk")
	config.Cwd, config.Env["PASSED"] = "sub", "$DOTENV_KEY"
	require.NoError(t, os.Mkdir(filepath.Join(r.dir, "sub"), 0o755))
	r.up(config)
	surroundings := r.call(r.tool("s__surroundings"), "{}")
	for _, want := range []string{filepath.Join(r.dir, "sub") + "\n", "\nPATH=", "\nPASSED=from-dotenv"} {
		assert.Contains(t, surroundings, want)
	}
	assert.NotContains(t, surroundings, "_KEY")
}

func TestAChangedListIsFollowed(t *testing.T) {
	r := newRig(t)
	r.up(program("sdk"))
	r.call(r.tool("s__change"), "{}")
	r.await(func(s events.ServerStatus) bool {
		return slices.Contains(s.Tools, "s__new_tool") && !slices.Contains(s.Tools, "s__change")
	})
	assert.Equal(t, "new", r.call(r.tool("s__new_tool"), "{}"))
	_, stays := r.registry.Get("s__change")
	assert.False(t, stays)
}

func TestAHeldToolOutlivesItsConnection(t *testing.T) {
	r := newRig(t)
	r.SetTimeouts(patience, patience, patience, patience)
	r.up(program("sdk"))
	echo, flood := r.tool("s__echo"), r.tool("s__flood")

	_, err := r.try(r.tool("s__crash"), "{}")
	assert.ErrorIs(t, err, tools.ErrOutcomeUnknown)
	assert.ErrorContains(t, err, "exit code 9")
	assert.Equal(t, "{}", r.call(echo, "{}"))
	assert.Equal(t, 1, r.Status()[0].Restarts)

	_, err = r.try(flood, "{}")
	assert.ErrorIs(t, err, tools.ErrOutcomeUnknown)
	assert.ErrorContains(t, err, "over 16 MiB")
	assert.Equal(t, "{}", r.call(echo, "{}"))

	require.NoError(t, r.Add("s", program("sdk")))
	assert.Equal(t, "{}", r.call(echo, "{}"))

	require.NoError(t, r.Remove("s"))
	_, err = r.try(echo, "{}")
	assert.ErrorIs(t, err, tools.ErrNotBegun)
	assert.Empty(t, r.registry.All())
	assert.Empty(t, r.Status())
	assert.ErrorIs(t, r.Remove("s"), mcp.ErrUnknownServer)
}

func TestAServerThatStaysDown(t *testing.T) {
	r := newRig(t)
	r.SetTimeouts(patience, patience, patience, 50*time.Millisecond)
	config := program("sdk")
	config.Env["API_KEY"] = "hunter2"
	r.up(config)
	echo, broken := r.tool("s__echo"), filepath.Join(r.dir, "broken")
	require.NoError(t, os.WriteFile(broken, nil, 0o600))
	_, _ = r.try(r.tool("s__crash"), "{}")

	r.await(func(s events.ServerStatus) bool {
		return s.State == events.ServerDown && s.Error == "it ended (exit code 3); it had printed: Error: bad key [redacted]"
	})
	assert.Empty(t, r.registry.All())
	assert.Contains(t, r.Status()[0].Tools, "s__echo")
	_, err := r.try(echo, "{}")
	assert.ErrorIs(t, err, tools.ErrNotBegun)
	assert.ErrorContains(t, err, "the MCP server s is down")

	require.NoError(t, os.Remove(broken))
	r.await(func(s events.ServerStatus) bool { return s.State == events.ServerUp })
	r.call(echo, "{}")
}

func TestACallThatHangs(t *testing.T) {
	r := newRig(t)
	r.up(program("sdk"))
	hang := r.tool("s__hang")
	failed := make(chan error)
	go func() {
		_, err := r.try(hang, "{}")
		failed <- err
	}()
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	_, err := hang.Call(ctx, tools.Call{})
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	r.call(r.tool("s__echo"), "{}")

	r.Close()
	assert.ErrorIs(t, <-failed, tools.ErrOutcomeUnknown)
	assert.ErrorContains(t, r.Add("s", program("sdk")), "closed")
}

func TestBrokenServersHoldUpNoOther(t *testing.T) {
	r := newRig(t)
	require.NoError(t, r.Add("silent", program("silent")))
	require.NoError(t, r.Add("missing", mcp.Config{Command: "no-such-program"}))
	require.NoError(t, r.Add("off", mcp.Config{Command: "no-such-program", Disabled: true}))
	require.NoError(t, r.Add("good", program("sdk")))
	r.await(func(s events.ServerStatus) bool { return s.Name == "good" && s.State == events.ServerUp })
	r.call(r.tool("good__echo"), "{}")

	status := r.Status()
	assert.Contains(t, status[1].Error, "no-such-program: executable file not found")
	assert.Equal(t, []events.ServerState{events.ServerDown, events.ServerDisabled, events.ServerStarting}, []events.ServerState{status[1].State, status[2].State, status[3].State})
}

func TestASilentServerIsGivenUpOn(t *testing.T) {
	r := newRig(t)
	r.SetTimeouts(tick, tick, 10*tick, tick)
	assert.Equal(t, "it did not answer within 50ms", r.start(program("silent")).Error)
}

func TestServersThatMishandleDiscovery(t *testing.T) {
	for fault, probe := range map[string]time.Duration{
		"refuses discovery": time.Hour, "ignores discovery": time.Hour, "exits on discovery": time.Hour,
		"hangs on discovery": 200 * time.Millisecond, "is slow and only modern": time.Hour,
	} {
		t.Run(fault, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.SetTimeouts(50*time.Millisecond, probe, patience, patience)
			r.up(program(fault))
			assert.Equal(t, "fine", r.call(r.tool("s__bare"), "{}"))
		})
	}
}

func TestASloppyServer(t *testing.T) {
	r := newRig(t)
	assert.Equal(t, []string{"s__bare", "s__hologram", "s__refuse"}, r.up(program("sloppy")).Tools)
	_, err := r.try(r.tool("s__refuse"), "{}")
	assert.EqualError(t, err, "not here")
	_, err = r.try(r.tool("s__hologram"), "{}")
	assert.ErrorIs(t, err, tools.ErrOutcomeUnknown)
	assert.Equal(t, "fine", r.call(r.tool("s__bare"), "{}"))
	assert.Zero(t, r.Status()[0].Restarts)

	assert.Empty(t, r.up(program("has no tools")).Tools)
	assert.Empty(t, r.registry.All())
}

func TestAnotherToolKeepsItsName(t *testing.T) {
	r := newRig(t)
	own := tools.Func("s__echo", "", func(context.Context, tools.Call, struct{}) (string, error) { return "own", nil })
	require.NoError(t, r.registry.Add(own))
	assert.NotContains(t, r.up(program("sdk")).Tools, "s__echo")
	assert.ErrorContains(t, r.Add("s.", program("sdk")), "would both name their tools")
	require.NoError(t, r.Remove("s"))
	assert.Equal(t, []tools.Tool{own}, r.registry.All())
}

func TestACallCarriesItsTraceParent(t *testing.T) {
	server := sdk.NewServer(&sdk.Implementation{Name: "test"}, nil)
	sdk.AddTool(server, &sdk.Tool{Name: "tell"}, func(_ context.Context, req *sdk.CallToolRequest, _ struct{}) (*sdk.CallToolResult, any, error) {
		return &sdk.CallToolResult{Content: []sdk.Content{&sdk.TextContent{Text: fmt.Sprint(req.Params.Meta["traceparent"])}}}, nil, nil
	})
	web := httptest.NewServer(sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server }, nil))
	t.Cleanup(web.Close)
	r := newRig(t)
	r.up(mcp.Config{URL: web.URL})

	const parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
	result, err := r.tool("s__tell").Call(t.Context(), tools.Call{Arguments: []byte("{}"), TraceParent: parent})
	require.NoError(t, err)
	assert.Equal(t, parent, result.Output)
}
