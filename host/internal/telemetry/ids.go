package telemetry

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"

	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/keel-agents/keel/agents"
)

// A span is made whole when it ends, perhaps by another process than the one that
// made its children. So its id is a hash of what the log calls it.

func digest(kind, run, name string) []byte {
	sum := sha256.Sum256(fmt.Appendf(nil, "%s\x00%s\x00%s", kind, run, name))
	return sum[:]
}

func traceID(root string) trace.TraceID { return trace.TraceID(digest("trace", root, "")) }

func runID(run string) trace.SpanID { return trace.SpanID(digest("run", run, "")) }

func approvalID(run, call string) trace.SpanID { return trace.SpanID(digest("approval", run, call)) }

func workID(run string, work agents.Work) trace.SpanID {
	return trace.SpanID(digest("work", run, fmt.Sprint(work.Attempt, " ", work.Call)))
}

// wantedIDs is how a span's ids reach the generator.
type wantedIDs struct {
	trace trace.TraceID
	span  trace.SpanID
}

func (ids wantedIDs) in(ctx context.Context) context.Context {
	return context.WithValue(ctx, wantedIDs{}, ids)
}

// IDs returns the generator that gives Keel's spans their ids, and all others random ones.
func IDs() sdktrace.IDGenerator { return generator{} }

type generator struct{}

func (generator) NewIDs(ctx context.Context) (trace.TraceID, trace.SpanID) {
	ids, wanted := ctx.Value(wantedIDs{}).(wantedIDs)
	if !wanted {
		_, _ = rand.Read(ids.trace[:]) // It never fails.
		_, _ = rand.Read(ids.span[:])
	}
	return ids.trace, ids.span
}

func (g generator) NewSpanID(ctx context.Context, _ trace.TraceID) trace.SpanID {
	_, id := g.NewIDs(ctx)
	return id
}

func withTraceParent(header string) context.Context {
	return propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier{"traceparent": header})
}

func traceParentIn(ctx context.Context) string {
	headers := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, headers)
	return headers["traceparent"]
}
