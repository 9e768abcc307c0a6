package telemetry

import (
	"log/slog"
	"testing"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
)

// BenchmarkRun is all that telemetry does for a run of one step, short of exporting.
func BenchmarkRun(b *testing.B) {
	b.Setenv("OTEL_SDK_DISABLED", "true")
	now := time.Now()
	event := func(data events.Data) events.Event {
		return events.Event{Ref: events.RefOf("support", "ann", "1"), Time: now, Data: data}
	}
	first, attempt := event(events.RunStarted{PromptTime: now}), &loop.Attempt{Model: "main/m", Began: now}
	run := []loop.Progress{
		{Event: first}, {Event: event(events.StepStart{})}, {Event: event(events.LLMResponse{}), Attempt: attempt},
		{Event: event(events.StepEnd{}), StepBegan: now}, {Event: event(events.RunEnded{Status: events.StatusCompleted})},
	}
	for name, provider := range map[string]trace.TracerProvider{"metrics": nil, "traces": sdktrace.NewTracerProvider(sdktrace.WithIDGenerator(IDs()))} {
		b.Run(name, func(b *testing.B) {
			t := New(b.Context(), Options{TracerProvider: provider, Logger: slog.Default()})
			b.ReportAllocs()
			for b.Loop() {
				t.Enter(b.Context(), first, attempt.Work)
				for _, p := range run {
					p.First, p.Known = first, true
					t.Stored(p)
				}
			}
		})
	}
}
