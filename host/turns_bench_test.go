package host_test

import (
	"context"
	"crypto/rand"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/host/hosttest"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/scripted"
	"github.com/keel-agents/keel/tools"
)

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
