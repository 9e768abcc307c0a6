package mcp_test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/mcp"
)

const roleVariable = "KEEL_TEST_ROLE"

// TestMain is also the servers that tests start, and a runtime for one to kill.
func TestMain(m *testing.M) {
	switch role := os.Getenv(roleVariable); role {
	case "":
		os.Exit(m.Run())
	case "runtime":
		var registry tools.Registry
		manager := mcp.NewManager(mcp.Options{Registry: &registry})
		_ = manager.Add("s", program("sdk"))
		manager.Wait(context.Background())
		daemon, _ := registry.Get("s__daemon")
		fmt.Println(must(daemon.Call(context.Background(), tools.Call{})).Output)
		time.Sleep(time.Hour)
	case "sdk":
		fmt.Println("Welcome!\n" + `{"level":"info","msg":"a log line that is JSON"}`)
		if _, err := os.Stat("broken"); err == nil {
			fmt.Fprintf(os.Stderr, "Error: bad key %s\n    at main\n", os.Getenv("API_KEY"))
			os.Exit(3)
		}
		_ = sdkServer().Run(context.Background(), &sdk.StdioTransport{})
		if os.Getenv("LINGER") != "" {
			time.Sleep(time.Hour)
		}
	case "forgetful":
		serveForgetfully(os.Getenv("REVISION"), os.Getenv("REFUSAL"))
	default:
		serveByHand(role)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// program is the config of this executable in a role.
func program(role string) mcp.Config {
	return mcp.Config{Command: must(os.Executable()), Env: map[string]string{roleVariable: role, "GORACE": "atexit_sleep_ms=0"}}
}

const exactSchema = `{"properties":{"id":{"const":1234567890123456789}},"type":"object"}`

func sdkServer() *sdk.Server {
	server := sdk.NewServer(&sdk.Implementation{Name: "test"}, &sdk.ServerOptions{PageSize: 3})
	add := func(name string, hints *sdk.ToolAnnotations, answer func(context.Context, *sdk.CallToolRequest) string) {
		server.AddTool(&sdk.Tool{Name: name, Annotations: hints, InputSchema: json.RawMessage(`{"type":"object"}`)},
			func(ctx context.Context, req *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
				return &sdk.CallToolResult{Content: []sdk.Content{&sdk.TextContent{Text: answer(ctx, req)}}}, nil
			})
	}
	simple := func(name string, answer func() string) {
		add(name, nil, func(context.Context, *sdk.CallToolRequest) string { return answer() })
	}
	add("echo", &sdk.ToolAnnotations{ReadOnlyHint: true}, func(_ context.Context, req *sdk.CallToolRequest) string {
		return string(req.Params.Arguments)
	})
	add("hang", &sdk.ToolAnnotations{IdempotentHint: true}, func(ctx context.Context, _ *sdk.CallToolRequest) string {
		<-ctx.Done()
		return ""
	})
	simple("surroundings", func() string { return must(os.Getwd()) + "\n" + strings.Join(os.Environ(), "\n") })
	server.AddTool(&sdk.Tool{Name: "exact", InputSchema: json.RawMessage(exactSchema)}, func(_ context.Context, req *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
		return &sdk.CallToolResult{StructuredContent: req.Params.Arguments}, nil
	})
	simple("crash", func() string { os.Exit(9); return "" })
	simple("flood", func() string { return strings.Repeat("x", 17<<20) })
	simple("change", func() string {
		simple("new.tool", func() string { return "new" })
		server.RemoveTools("change")
		return "changed"
	})
	simple("daemon", func() string {
		pid := must(exec.Command("sh", "-c", "setsid sleep 600 >/dev/null 2>&1 & echo $!").Output())
		return fmt.Sprint(os.Getpid(), " ", string(pid))
	})
	return server
}

// sloppyTools is served on every page, under one cursor.
const sloppyTools = `{"nextCursor": "again", "tools": [
	{"name": "bare"},
	{"name": "refuse", "inputSchema": {"$schema": "https://example.com/dialect", "required": null}},
	{"name": "hologram", "inputSchema": {"type": "object"}},
	{"name": "hopeless", "inputSchema": {"type": "object", "properties": {"a": {"type": "text"}}}}]}`

// serveByHand is a server with a fault that the SDK's own would not have.
func serveByHand(fault string) {
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		req, ok := must(jsonrpc.DecodeMessage(lines.Bytes())).(*jsonrpc.Request)
		if !ok || !req.IsCall() {
			continue
		}
		reply := &jsonrpc.Response{ID: req.ID}
		switch discover := req.Method == "server/discover"; {
		case fault == "silent", discover && fault == "ignores discovery":
			continue
		case discover && fault == "exits on discovery":
			os.Exit(1)
		case discover && fault == "hangs on discovery":
			time.Sleep(time.Hour)
		case discover && fault == "is slow and only modern":
			time.Sleep(200 * time.Millisecond)
			reply.Result = []byte(`{"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}`)
		case req.Method == "initialize" && fault != "is slow and only modern":
			reply.Result = []byte(`{"protocolVersion": "2024-11-05", "capabilities": {}, "serverInfo": {"name": "s"}}`)
		case req.Method == "tools/list" && fault != "has no tools":
			reply.Result = []byte(sloppyTools)
		case strings.Contains(string(req.Params), `"bare"`):
			reply.Result = []byte(`{"content": [{"type": "text", "text": "fine"}]}`)
		case strings.Contains(string(req.Params), `"hologram"`):
			reply.Result = []byte(`{"content": [{"type": "hologram"}]}`)
		default:
			reply.Error = &jsonrpc.Error{Code: jsonrpc.CodeMethodNotFound, Message: "not here"}
		}
		fmt.Printf("%s\n", must(jsonrpc.EncodeMessage(reply)))
	}
}

// serveForgetfully answers one call, and from then on sends a refusal, in which ID stands for the request's.
func serveForgetfully(revision, refusal string) {
	forgotten := false
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		var req request
		_ = json.Unmarshal(lines.Bytes(), &req) // The client writes only JSON.
		answer := `"result": {"tools": [{"name": "a"}], "ttlMs": 3600000}`
		switch {
		case req.ID == nil:
			continue
		case forgotten:
			fmt.Println(strings.Replace(refusal, ": ID", ": "+string(req.ID), 1))
			continue
		case req.Method == "server/discover" && revision < "2026":
			answer = `"error": {"code": -32601, "message": "not here"}`
		case req.Method == "server/discover":
			answer = `"result": {"supportedVersions": ["` + revision + `"], "capabilities": {"tools": {}}}`
		case req.Method == "initialize":
			answer = `"result": {"protocolVersion": "` + revision + `", "capabilities": {"tools": {}}, "serverInfo": {"name": "s"}}`
		case req.Method == "tools/call":
			answer, forgotten = `"result": `+done, true
		}
		fmt.Printf(`{"jsonrpc": "2.0", "id": %s, %s}`+"\n", req.ID, answer)
	}
}
