package telemetry

import (
	"context"
	"log/slog"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	"google.golang.org/grpc"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

type receiver struct {
	collector.UnimplementedTraceServiceServer
	requests chan *collector.ExportTraceServiceRequest
}

func (r receiver) Export(_ context.Context, request *collector.ExportTraceServiceRequest) (*collector.ExportTraceServiceResponse, error) {
	r.requests <- request
	return &collector.ExportTraceServiceResponse{}, nil
}

func TestSpansGoOverGRPCWhateverBytesTheyHold(t *testing.T) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server, r := grpc.NewServer(), receiver{requests: make(chan *collector.ExportTraceServiceRequest, 1)}
	collector.RegisterTraceServiceServer(server, r)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	keeltest.ForgetKeys()
	t.Setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://"+listener.Addr().String())
	t.Setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
	t.Setenv("OTEL_BSP_SCHEDULE_DELAY", "1")

	telemetry := New(t.Context(), Options{Logger: slog.New(slog.NewTextHandler(t.Output(), nil))})
	defer telemetry.Close()
	ended := events.Event{Ref: events.RefOf("support", "caf\xe9", "1"), Data: events.RunEnded{Status: events.StatusCompleted}}
	telemetry.Stored(loop.Progress{Event: ended, First: ended, Known: true})

	request := keeltest.Receive(t, "a span", r.requests)
	assert.Equal(t, "invoke_agent support", request.GetResourceSpans()[0].GetScopeSpans()[0].GetSpans()[0].GetName())
}
