package mcp_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/host/internal/doors/doortest"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestTheTypeScriptSDKs(t *testing.T) {
	keeltest.NeedsNode(t)
	t.Parallel()
	r := doortest.New(t)
	out := keeltest.Output(t, keeltest.Node(t, "testdata/clients.mjs", r.URL+"/mcp", r.Key(events.CallerUser, "ann")))
	assert.Equal(t, "client 2026-07-28\nclient 2025-11-25\nsdk 2025-11-25\n", out)
	assert.EqualValues(t, 3, r.Effects.Load())
}

// fixtures has a task for each tool that the scenarios call by name. They give it arguments of their own.
var fixtures = map[string]string{
	"test_simple_text": "This is a simple text response for testing.", "test_error_handling": "fail", "test_tool_with_progress": "think",
	"test_streaming_elicitation": "call close", "test_logging_tool": "think",
	"slow_compute": "computed", "failing_job": "fail", "confirm_delete": "call close", "multi_input": "call close close",
}

// scenarios has the checks of each that cannot apply, with the reason. The scenarios that are left out
// need tools that behave as no agent does, or resources, prompts, logging, sampling or a stored session.
var scenarios = map[string][]string{
	"server-initialize": nil, "ping": nil, "tools-list": nil, "tools-call-simple-text": nil, "tools-call-error": nil, "tools-call-with-progress": nil,
	"server-sse-multiple-streams": nil, "http-header-validation": nil,
	"tasks-wire-fields": nil, "tasks-request-state-removal": nil, "tasks-mrtr-input": nil, "tasks-capability-negotiation": nil,
	// No tool requires a capability of the client.
	"server-stateless": {"sep-2575-server-rejects-undeclared-capability", "sep-2575-missing-capability-http-400"},
	// Every agent's tool can be a task, so there is no "greet".
	"tasks-request-headers":       {"tasks-headers-tolerate-mcp-method-on-tools-call"},
	"tasks-dispatch-and-envelope": {"sep-2663-legacy-task-param-ignored", "tasks-result-type-complete-on-non-task-responses"},
	// There are no prompts or resources.
	"caching": {"sep-2549-prompts-list-caching-hints", "sep-2549-resources-list-caching-hints", "sep-2549-resources-templates-list-caching-hints"},
}

var failedCheck = regexp.MustCompile(`\[([a-z0-9-]+) *\] \S*FAILURE`)

func conforms(t *testing.T, url, scenario string, inapplicable []string) {
	out, _ := keeltest.NodeProgram(t, "conformance", "server", "--url", url+"/mcp", "--scenario", scenario).CombinedOutput() // It fails if any check does.
	var failed []string
	for _, match := range failedCheck.FindAllSubmatch(out, -1) {
		failed = append(failed, string(match[1]))
	}
	require.Regexp(t, fmt.Sprintf(`Passed: [1-9]\d*/\d+, %d failed`, len(inapplicable)), string(out))
	assert.Equal(t, inapplicable, failed)
}

// The scenario is for a server that asks for no token.
func TestConformanceOfAnOpenPort(t *testing.T) {
	keeltest.NeedsNode(t)
	t.Parallel()
	h, err := host.Start(keeltest.Context(t), host.Options{Data: keeltest.StoreDir(t), Workspace: t.TempDir(), HTTP: "127.0.0.1:0", Open: true})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, h.Close()) })
	conforms(t, h.HTTPURL(), "dns-rebinding-protection", nil)
}

func TestConformance(t *testing.T) {
	keeltest.NeedsNode(t)
	t.Parallel()
	var agents string
	for name := range fixtures {
		agents += "  " + name + ": {model: main/m, permissions: {tools: {allow: [close, ask_user]}}, approve: *rules}\n"
	}
	r := doortest.New(t, doortest.Options{Config: agents})
	target, err := url.Parse(r.URL)
	require.NoError(t, err)
	// The suite can send no key, and no task.
	proxy := httptest.NewServer(&httputil.ReverseProxy{Transport: bearer(r.Token), FlushInterval: -1, Rewrite: func(req *httputil.ProxyRequest) {
		req.SetURL(target)
		if req.In.Method != http.MethodPost {
			return
		}
		body, _ := io.ReadAll(req.In.Body) // The door refuses what is cut short.
		if task, known := fixtures[gjson.GetBytes(body, "params.name").Str]; known {
			body, _ = sjson.SetBytes(body, "params.arguments", args{"task": task})
		}
		req.Out.Body, req.Out.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	}})
	t.Cleanup(proxy.Close)
	for scenario, inapplicable := range scenarios {
		t.Run(scenario, func(t *testing.T) { conforms(t, proxy.URL, scenario, inapplicable) })
	}
}
