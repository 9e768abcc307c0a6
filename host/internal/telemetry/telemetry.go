package telemetry

import (
	"context"
	"log/slog"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// flushTimeout is how long Close waits for a collector.
const flushTimeout = 3 * time.Second

// Options configures a [Telemetry].
type Options struct {
	// Bus and Client are read at each scrape, for the backlog and the triggers.
	Bus    *bus.Bus
	Client *keel.Client
	// TracerProvider, if set, is used in place of one from the OTEL_ variables.
	TracerProvider trace.TracerProvider
	Logger         *slog.Logger
}

// Telemetry is one host's metrics and traces. It is an [agents.Observer].
type Telemetry struct {
	log      *slog.Logger
	registry *prometheus.Registry
	metrics  *metrics
	// spans is nil if tracing is off, and own unless the provider is Keel's.
	spans *spans
	own   *sdktrace.TracerProvider
}

// New returns a telemetry that must be closed. Variables that it cannot follow are
// logged, and leave tracing off.
func New(ctx context.Context, opts Options) *Telemetry {
	t := &Telemetry{log: opts.Logger, registry: prometheus.NewRegistry()}
	t.metrics = newMetrics(t.registry)
	t.registry.MustRegister(newStoreCollector(opts), collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))

	provider := opts.TracerProvider
	if provider == nil {
		own, err := providerFromEnv(ctx, opts.Logger)
		if err != nil {
			opts.Logger.Warn("traces are off", "why", err)
		}
		if own != nil {
			t.own, provider = own, own
		}
	}
	if provider != nil {
		t.spans = newSpans(provider, opts.Logger)
	}
	return t
}

// Handler serves the metrics.
func (t *Telemetry) Handler() http.Handler {
	return promhttp.HandlerFor(t.registry, promhttp.HandlerOpts{})
}

// Stored counts an event, and emits the spans that it ends.
func (t *Telemetry) Stored(p loop.Progress) {
	t.metrics.count(p)
	if t.spans != nil {
		t.spans.emit(p)
	}
}

// Enter puts the span that a call will have in its context. With tracing off, the
// publisher's traceparent passes through.
func (t *Telemetry) Enter(ctx context.Context, first events.Event, work loop.Work) (context.Context, string) {
	if t.spans == nil {
		return ctx, first.TraceParent
	}
	ctx = trace.ContextWithSpanContext(ctx, t.spans.runContext(first).of(workID(first.Run, work)))
	return ctx, traceParentIn(ctx)
}

// Close sends the spans that are left. A provider from the options stays open.
func (t *Telemetry) Close() {
	if t.own != nil {
		ctx, cancel := context.WithTimeout(context.Background(), flushTimeout)
		defer cancel()
		if err := t.own.Shutdown(ctx); err != nil {
			t.log.Warn("the last spans may be lost", "error", err)
		}
	}
}
