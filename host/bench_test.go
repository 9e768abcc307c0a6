package host_test

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/scripted"
	"github.com/keel-agents/keel/tools"
)

// BenchmarkReferenceRun is four model calls and three tool calls in a new
// session, by keel.ask. The model is in the process, and streams 20 deltas.
func BenchmarkReferenceRun(b *testing.B) {
	for _, flush := range []struct {
		name  string
		every time.Duration
	}{{"always", 0}, {"1s", time.Second}} {
		for _, atOnce := range []int{64, 1} {
			b.Run(fmt.Sprintf("sync=%s/at-once=%d", flush.name, atOnce), func(b *testing.B) { referenceRuns(b, flush.every, atOnce) })
		}
	}
}

func referenceRuns(b *testing.B, flushEvery time.Duration, atOnce int) {
	var want strings.Builder
	for i := range 20 {
		fmt.Fprintf(&want, "tok%02d ", i)
	}
	type message struct {
		Text string `json:"text"`
	}
	h, err := host.Start(b.Context(), host.Options{
		Data: b.TempDir(), Sync: flushEvery,
		Providers: []providers.Service{{Name: "fake", Provider: scripted.New(
			scripted.Call("echo", `{"text":"hello 0"}`), scripted.Call("echo", `{"text":"hello 1"}`),
			scripted.Call("echo", `{"text":"hello 2"}`), scripted.Say(want.String()))}},
		Tools: []tools.Tool{tools.Func("echo", "Repeats text.",
			func(_ context.Context, _ tools.Call, m message) (string, error) { return m.Text, nil }, tools.Idempotent())},
		Agents: []agents.Agent{{Name: "a", Model: "fake/m", Permissions: agents.Permissions{Tools: agents.Rule{Allow: []string{"echo"}}}}},
	})
	require.NoError(b, err)
	defer h.Close()

	var taken atomic.Int64
	var askers sync.WaitGroup
	b.ResetTimer()
	for range atOnce {
		askers.Go(func() {
			for taken.Add(1) <= int64(b.N) {
				var answer events.Answer
				reply, err := h.Conn().Request("keel.ask.a", []byte("go"), keeltest.Patience)
				if !assert.NoError(b, err) || !assert.NoError(b, json.Unmarshal(reply.Data, &answer)) || !assert.Equal(b, want.String(), answer.Output) {
					return
				}
			}
		})
	}
	askers.Wait()
	b.StopTimer()
	b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "runs/s")
}
