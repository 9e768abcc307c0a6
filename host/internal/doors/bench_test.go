package doors_test

import (
	"bufio"
	"io"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors/doortest"
	"github.com/keel-agents/keel/internal/keeltest"
)

// row is a door's request for a streamed answer from the agent default. In its body and headers, $N is a number that is new each time.
type row struct {
	name, request, body string
	header              []string
}

var rows = []row{
	{name: "aisdk", request: "POST /v1/agents/default/ui", body: `{"id": "chat-$N", "messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": "hi"}]}]}`},
	{name: "chat", request: "POST /v1/chat/completions", body: `{"model": "default", "stream": true, "messages": [{"role": "user", "content": "hi"}]}`, header: fromSDK},
	{name: "chat-session", request: "POST /v1/chat/completions", body: `{"model": "default", "stream": true, "messages": [{"role": "user", "content": "hi"}]}`, header: []string{"Keel-Session", "s$N"}},
	{name: "a2a", request: "POST /a2a/default", header: []string{"A2A-Version", "1.0"}, body: `{"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage",
		"params": {"message": {"messageId": "m$N", "role": "ROLE_USER", "parts": [{"text": "hi"}]}}}`},
	{
		name: "mcp", request: "POST /mcp",
		header: []string{"Accept", "application/json, text/event-stream", "Mcp-Protocol-Version", "2026-07-28", "Mcp-Method", "tools/call", "Mcp-Name", "default"},
		body: `{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "default", "arguments": {"task": "hi"},
			"_meta": {"progressToken": 1, "io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}}}`,
	},
	{
		name: "mcp-2025", request: "POST /mcp", header: []string{"Mcp-Protocol-Version", "2025-11-25", "Mcp-Session-Id", "s"},
		body: `{"jsonrpc": "2.0", "id": $N, "method": "tools/call", "params": {"name": "default", "arguments": {"task": "hi"}, "_meta": {"progressToken": 1}}}`,
	},
	{name: "responses", request: "POST /v1/responses", body: `{"model": "default", "stream": true, "input": "hi"}`, header: fromSDK},
}

// fromSDK marks a request of an OpenAI SDK, which costs a write so that its repeat can be recognized.
var fromSDK = []string{"X-Stainless-Retry-Count", "0"}

// firstToken is what the model says first, and is in no prompt.
const firstToken = "FIRST"

// BenchmarkFirstToken times a user's request until the first token arrives, through each door and through
// Keel's own event stream. They take turns, so that they meet the same load. It reports medians.
func BenchmarkFirstToken(b *testing.B) {
	arrived := make(chan struct{})
	r := doortest.New(b, doortest.Options{Model: func(_ keeltest.Request, reply *keeltest.Reply) {
		reply.Text(firstToken)
		select {
		case <-arrived: // So a door that does not stream would never end.
		case <-reply.Done():
		}
		reply.Say(" token")
	}})
	key, took, n := r.Key(events.CallerUser, "ann"), map[string][]time.Duration{}, 0
	measure := func(name string, open func() io.Reader) {
		began := time.Now()
		lines := bufio.NewReader(open())
		for line := ""; !strings.Contains(line, firstToken); {
			var err error
			line, err = lines.ReadString('\n')
			require.NoError(b, err, "%s: %s", name, line)
		}
		took[name] = append(took[name], time.Since(began))
		arrived <- struct{}{}
		_, err := io.Copy(io.Discard, lines)
		require.NoError(b, err)
	}
	for b.Loop() {
		measure("keel", func() io.Reader {
			accepted, err := io.ReadAll(r.Send(key, "POST /v1/agents/default/runs", `{"text": "hi"}`).Body)
			require.NoError(b, err)
			return r.Send(key, "GET /v1/runs/"+gjson.GetBytes(accepted, "run").Str+"/events", "").Body
		})
		for _, door := range rows {
			n++
			number := strings.NewReplacer("$N", strconv.Itoa(n))
			header := slices.Clone(door.header)
			for i := range header {
				header[i] = number.Replace(header[i])
			}
			measure(door.name, func() io.Reader { return r.Send(key, door.request, number.Replace(door.body), header...).Body })
		}
	}
	for name, all := range took {
		slices.Sort(all)
		b.ReportMetric(all[len(all)/2].Seconds()*1000, name+"-ms")
	}
}
