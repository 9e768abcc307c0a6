package telemetry

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// spans emits each span once the event that ends it is stored.
type spans struct {
	tracer trace.Tracer
	// content lets prompts, answers, arguments, results and errors' words into spans.
	content   bool
	warnOfIDs func()
}

func newSpans(provider trace.TracerProvider, log *slog.Logger) *spans {
	capture := strings.ToLower(os.Getenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"))
	return &spans{
		tracer:  provider.Tracer("github.com/keel-agents/keel", trace.WithInstrumentationVersion(keel.Version)),
		content: capture == "true" || strings.HasPrefix(capture, "span_"),
		warnOfIDs: sync.OnceFunc(func() {
			log.Warn("spans will not nest, since the TracerProvider lacks sdktrace.WithIDGenerator(host.SpanIDs())")
		}),
	}
}

// runContext is where a run is in its trace.
type runContext struct {
	// parent is the span that the run is under. It is not valid for the root of a trace.
	parent trace.SpanContext
	own    trace.SpanContext
}

// of returns a span of the run's trace.
func (p runContext) of(id trace.SpanID) trace.SpanContext { return p.own.WithSpanID(id) }

func (s *spans) runContext(first events.Event) runContext {
	started, _ := first.Data.(events.RunStarted)
	root := first.Run
	if started.Parent != nil {
		root = cmp.Or(started.Parent.Root, first.ParentRun)
	}
	// The sampler is asked about the topmost run, so that all processes keep or drop
	// the whole trace. This span is never ended, and so never sent.
	publisher, ids := withTraceParent(first.TraceParent), wantedIDs{traceID(root), runID(root)}
	_, probe := s.tracer.Start(ids.in(publisher), "invoke_agent")
	p := runContext{parent: trace.SpanContextFromContext(publisher), own: probe.SpanContext().WithSpanID(runID(first.Run))}
	if probe.IsRecording() && probe.SpanContext().SpanID() != ids.span {
		s.warnOfIDs()
	}
	if !p.parent.IsValid() {
		p.own = p.own.WithTraceID(ids.trace)
	}
	if started.Parent != nil {
		p.parent = p.of(workID(first.ParentRun, loop.Work{Call: started.Parent.CallID}))
	}
	return p
}

// span is one that has ended.
type span struct {
	id       trace.SpanID
	name     string
	kind     trace.SpanKind
	from, to time.Time
	attrs    []attribute.KeyValue
	content  []attribute.KeyValue
	// fault is empty unless it failed. The message may quote content.
	fault, message string
}

func (s *spans) emit(p loop.Progress) {
	ended, isEnd := p.Event.Data.(events.RunEnded)
	if !isEnd && p.Attempt == nil && len(p.Calls) == 0 {
		return
	}
	run := s.runContext(p.First)
	if !run.own.IsSampled() {
		return
	}
	if p.Attempt != nil {
		s.send(p, run.own, s.chat(p))
	}
	for _, call := range p.Calls {
		if !call.Asked.IsZero() {
			s.send(p, run.own, approval(p, call))
		}
		s.send(p, run.own, s.tool(p, call))
	}
	if isEnd {
		s.send(p, run.parent.WithTraceID(run.own.TraceID()), s.agent(p, ended))
	}
}

func (s *spans) send(p loop.Progress, parent trace.SpanContext, out span) {
	ctx := wantedIDs{parent.TraceID(), out.id}.in(context.Background())
	if parent.IsValid() {
		ctx = trace.ContextWithSpanContext(ctx, parent)
	}
	_, sent := s.tracer.Start(ctx, out.name, trace.WithSpanKind(out.kind), trace.WithTimestamp(out.from),
		trace.WithAttributes(out.attrs...), trace.WithAttributes(out.content...), trace.WithAttributes(
			textAttr("gen_ai.agent.name", p.Event.Agent), textAttr("gen_ai.conversation.id", conversationID(p.Event.Ref)), textAttr("keel.run.id", p.Event.Run)))
	if out.fault != "" {
		if !s.content {
			out.message = ""
		}
		sent.SetAttributes(attribute.String("error.type", out.fault))
		sent.SetStatus(codes.Error, strings.ToValidUTF8(out.message, "\uFFFD"))
	}
	if out.to.Before(out.from) { // The two may be from different clocks.
		out.to = out.from
	}
	sent.End(trace.WithTimestamp(out.to))
}

// conversationID keeps a backend from joining two callers' sessions of one name. It has a hash of
// the owner, since a user's name is often an email address.
func conversationID(ref events.Ref) string {
	if ref.Owner == (events.Owner{}) {
		return ref.Session
	}
	return naming.Digest(ref.Tenant, ref.User) + "/" + ref.Session
}

// A span is made whole when it ends, perhaps by another process than the one that
// made its children. So its id is a hash of what the log calls it.

func digest(kind, run, name string) []byte {
	sum := sha256.Sum256(fmt.Appendf(nil, "%s\x00%s\x00%s", kind, run, name))
	return sum[:]
}

func traceID(root string) trace.TraceID { return trace.TraceID(digest("trace", root, "")) }

func runID(run string) trace.SpanID { return trace.SpanID(digest("run", run, "")) }

func approvalID(run, call string) trace.SpanID { return trace.SpanID(digest("approval", run, call)) }

func workID(run string, work loop.Work) trace.SpanID {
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
