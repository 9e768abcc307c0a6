//go:build unix

package e2e

import (
	"encoding/hex"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	otlp "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

const publisherTrace, publisherSpan = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"

// receiver is an OTLP/HTTP collector.
type receiver struct {
	url   string
	mu    sync.Mutex
	spans []*otlp.Span
	// bytes is all that it was sent.
	bytes string
}

func newReceiver(t *testing.T) *receiver {
	c := &receiver{}
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		var request collector.ExportTraceServiceRequest
		assert.Equal(t, "/v1/traces", r.URL.Path)
		assert.NoError(t, proto.Unmarshal(body, &request))
		c.mu.Lock()
		defer c.mu.Unlock()
		c.bytes += string(body)
		for _, process := range request.GetResourceSpans() {
			for _, scope := range process.GetScopeSpans() {
				c.spans = append(c.spans, scope.GetSpans()...)
			}
		}
	}))
	t.Cleanup(server.Close)
	c.url = server.URL
	return c
}

func (c *receiver) received() ([]*otlp.Span, string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.spans), c.bytes
}

const tracedConfig = `
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
agents:
  default:
    model: main/m
    permissions: {tools: {allow: [look]}, subagents: {allow: [helper]}}
    approve: [look]
  helper: {model: main/m, permissions: {tools: {allow: [page]}}}
tools:
  look: {subject: shop.look}
  page: {http: {url: "%s"}}
`

func TestOneTraceGoesThroughProcessesToolsSubagentsAndAKill(t *testing.T) {
	headers, hanging := make(chan string, 2), make(chan struct{})
	page := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		headers <- r.Header.Get("Traceparent")
		http.Error(w, "a private failure", http.StatusBadRequest)
	}))
	t.Cleanup(page.Close)
	var hung atomic.Bool
	r := newRig(t, fmt.Sprintf(tracedConfig, page.URL), func(req keeltest.Request, reply *keeltest.Reply) {
		switch {
		case !hung.Swap(true):
			close(hanging)
			<-reply.Done()
		case req.Results() != nil:
			reply.Say("a private answer")
		case req.Prompt() == "a private task":
			reply.Call("page", "{}")
		default:
			reply.Call("look", `{"a": "private argument"}`, "agent__helper", `{"task": "a private task"}`)
		}
	})
	c := newReceiver(t)
	r.write(".env", "OTEL_EXPORTER_OTLP_ENDPOINT="+c.url+"\nOTEL_SERVICE_NAME=shop-agents")
	first, toolWorker := r.worker("--roles", "agents"), r.worker("--roles", "tools")
	r.service("shop.look", func(msg *nats.Msg) string { headers <- msg.Header.Get("traceparent"); return "a private result" })

	require.NoError(t, r.nc.PublishMsg(&nats.Msg{
		Subject: "keel.prompt.default", Data: []byte(`{"id": "1", "text": "a private prompt"}`),
		Header: nats.Header{"traceparent": {"00-" + publisherTrace + "-" + publisherSpan + "-01"}},
	}))
	keeltest.Receive(t, "the model call", hanging)
	first.kill()
	second, run := r.worker("--roles", "agents"), events.RefOf("default", "", "1").Run
	keeltest.Await[events.ApprovalRequested](t, r.follow(run))
	r.do(0, "kctl", "approve", run)
	r.collect(run)
	for _, p := range []*process{second, toolWorker} {
		p.signal(syscall.SIGTERM) // It sends what is left.
		require.Zero(t, r.exitCode(p))
	}

	spans, sent := c.received()
	names := map[string]string{publisherSpan: "publisher"}
	for _, span := range spans {
		names[hex.EncodeToString(span.GetSpanId())] = span.GetName()
	}
	var edges []string
	for _, span := range spans {
		assert.Equal(t, publisherTrace, hex.EncodeToString(span.GetTraceId()))
		edge := names[hex.EncodeToString(span.GetParentSpanId())] + " > " + span.GetName()
		for _, attribute := range span.GetAttributes() {
			if attribute.GetKey() == "error.type" {
				edge += ": " + attribute.GetValue().GetStringValue()
			}
		}
		edges = append(edges, edge)
	}
	for range 2 {
		header := strings.Split(keeltest.Receive(t, "a tool's header", headers), "-")
		require.Len(t, header, 4)
		edges = append(edges, names[header[2]]+" > service in "+header[1])
	}
	assert.ElementsMatch(t, []string{
		"publisher > invoke_agent default",
		"invoke_agent default > chat m: interrupted", "invoke_agent default > chat m", "invoke_agent default > chat m",
		"invoke_agent default > await_approval look", "invoke_agent default > execute_tool look", "execute_tool look > service in " + publisherTrace,
		"invoke_agent default > execute_tool agent__helper", "execute_tool agent__helper > invoke_agent helper",
		"invoke_agent helper > chat m", "invoke_agent helper > chat m",
		"invoke_agent helper > execute_tool page: error", "execute_tool page > service in " + publisherTrace,
	}, edges)
	assert.Contains(t, sent, "shop-agents")
	assert.Contains(t, sent, "gen_ai.usage.input_tokens")
	assert.NotContains(t, sent, "private")
}

func TestTheVariablesSayWhatIsSent(t *testing.T) {
	for variable, want := range map[string]struct{ sent, warned string }{
		"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=true": {sent: `[{"role":"user","parts":[{"type":"text","content":"hello"}]}]`},
		"OTEL_SDK_DISABLED=true":                                  {},
		"OTEL_TRACES_SAMPLER=always_off":                          {},
		"OTEL_TRACES_EXPORTER=zipkin":                             {warned: "only otlp and none"},
	} {
		t.Run(variable, func(t *testing.T) {
			r, c := newRig(t, config, echo), newReceiver(t)
			r.write(".env", "OTEL_EXPORTER_OTLP_ENDPOINT="+c.url+"\n"+variable)
			_, stderr := r.do(0, "runtime", "--prompt", "hello")
			_, sent := c.received()
			assert.Equal(t, want.sent == "", sent == "")
			assert.Contains(t, sent, want.sent)
			assert.Contains(t, stderr, want.warned)
		})
	}
}
