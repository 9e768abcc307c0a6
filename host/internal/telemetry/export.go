package telemetry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/keel-agents/keel"
)

// otlpSetting returns a variable for traces, or else the one for every signal.
func otlpSetting(name string) string {
	return strings.TrimSpace(cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_TRACES_"+name), os.Getenv("OTEL_EXPORTER_OTLP_"+name)))
}

// providerFromEnv returns nil unless the variables ask for traces. The SDK reads the rest of them.
func providerFromEnv(ctx context.Context, log *slog.Logger) (*sdktrace.TracerProvider, error) {
	kind := strings.ToLower(strings.TrimSpace(os.Getenv("OTEL_TRACES_EXPORTER")))
	switch {
	case strings.EqualFold(os.Getenv("OTEL_SDK_DISABLED"), "true"), kind == "none", kind == "" && otlpSetting("ENDPOINT") == "":
		return nil, nil
	case kind != "" && kind != "otlp":
		return nil, fmt.Errorf("OTEL_TRACES_EXPORTER is %q, and Keel has only otlp and none", kind)
	}
	exporter, err := newExporter(ctx)
	if err != nil {
		return nil, err
	}
	process, err := resource.New(ctx,
		resource.WithAttributes(attribute.String("service.name", "keel"), attribute.String("service.version", keel.Version)),
		resource.WithTelemetrySDK(), resource.WithHost(), resource.WithProcessPID(), resource.WithFromEnv())
	if err != nil {
		log.Warn("traces describe this process only in part", "why", err)
	}
	return sdktrace.NewTracerProvider(
		sdktrace.WithBatcher(&loggingExporter{SpanExporter: exporter, log: log}), sdktrace.WithResource(process), sdktrace.WithIDGenerator(IDs()),
	), nil
}

func newExporter(ctx context.Context) (sdktrace.SpanExporter, error) {
	// Given a bare host:port, the exporters would send to their default one, or to none.
	if endpoint := otlpSetting("ENDPOINT"); endpoint != "" && !strings.Contains(endpoint, "://") {
		return nil, errors.New("the OTLP endpoint must be a URL, such as http://127.0.0.1:4318")
	}
	switch protocol := strings.ToLower(otlpSetting("PROTOCOL")); protocol {
	case "", "http/protobuf":
		return otlptracehttp.New(ctx)
	case "grpc":
		return otlptracegrpc.New(ctx)
	default:
		return nil, fmt.Errorf("the OTLP protocol is %q, and Keel has only http/protobuf and grpc", protocol)
	}
}

// loggingExporter tells the host's log when spans begin to be lost, and when that
// ends. The SDK would tell a global handler of every batch.
type loggingExporter struct {
	sdktrace.SpanExporter
	log     *slog.Logger
	failing atomic.Bool
}

func (e *loggingExporter) ExportSpans(ctx context.Context, batch []sdktrace.ReadOnlySpan) error {
	err := e.SpanExporter.ExportSpans(ctx, batch)
	wasFailing := e.failing.Swap(err != nil)
	switch {
	case err != nil && !wasFailing:
		e.log.Warn("spans are being lost", "error", err)
	case err == nil && wasFailing:
		e.log.Info("spans reach the collector again")
	}
	return nil
}
