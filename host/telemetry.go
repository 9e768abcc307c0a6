package host

import (
	"context"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/keel-agents/keel/host/internal/telemetry"
)

// SpanIDs returns what an [Options.TracerProvider] must be made with, by
// [sdktrace.WithIDGenerator]. A run's spans end in different processes, so Keel derives
// their ids from its log. The program's other spans get random ones, as they would anyway.
func SpanIDs() sdktrace.IDGenerator { return telemetry.IDs() }

func (h *Host) startTelemetry(ctx context.Context) error {
	h.telemetry = telemetry.New(ctx, telemetry.Options{Bus: h.bus, Client: h.client, TracerProvider: h.opts.TracerProvider, Logger: h.log})
	return nil
}
