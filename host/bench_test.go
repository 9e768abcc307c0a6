package host_test

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/host/hosttest"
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

// BenchmarkTurnCost compares turns 26 to 75 of a session with turns 976 to 1,025 of
// another. They take turns, so that whatever else the machine does falls on both.
func BenchmarkTurnCost(b *testing.B) {
	h := hosttest.Start(b, host.Options{
		Providers: []providers.Service{{Name: "fake", Provider: scripted.New(scripted.Call("look", "{}"), scripted.Say("Here it is."))}},
		Models:    []providers.Model{{Name: "small", Provider: "fake", ID: "m", ContextWindow: 8000}},
		Tools:     []tools.Tool{tool("look", func(context.Context, tools.Call) (string, error) { return strings.Repeat("found ", 100), nil })},
		Agents:    []agents.Agent{{Name: "a", Model: "small", Permissions: agents.Permissions{Tools: agents.Rule{Allow: []string{"look"}}}}},
	})
	talk := func(session string, turns int) time.Duration {
		began := time.Now()
		for range turns {
			answer, err := h.Client().Ask(b.Context(), "a", keel.Prompt{Session: session, Text: "Look it up."})
			require.NoError(b, err)
			require.Equal(b, events.StatusCompleted, answer.Status)
		}
		return time.Since(began)
	}
	var early, late time.Duration
	for b.Loop() {
		short, long := rand.Text(), rand.Text()
		talk(long, 975)
		talk(short, 25)
		for range 50 {
			early, late = early+talk(short, 1), late+talk(long, 1)
		}
	}
	b.ReportMetric(early.Seconds()*1000/50/float64(b.N), "ms/turn-50")
	b.ReportMetric(late.Seconds()*1000/50/float64(b.N), "ms/turn-1000")
	b.ReportMetric(float64(late)/float64(early), "ratio")
}
