package telemetry

import (
	"cmp"
	"context"
	"log/slog"
	"os"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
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

// place is where a run is in its trace.
type place struct {
	// above is the span that the run is under. It is not valid for the root of a trace.
	above trace.SpanContext
	own   trace.SpanContext
}

// of returns a span of the run's trace.
func (p place) of(id trace.SpanID) trace.SpanContext { return p.own.WithSpanID(id) }

func (s *spans) place(first events.Event) place {
	started, _ := first.Data.(events.RunStarted)
	root := first.Run
	if started.Parent != nil {
		root = cmp.Or(started.Parent.Root, first.ParentRun)
	}
	// The sampler is asked about the topmost run, so that all processes keep or drop
	// the whole trace. This span is never ended, and so never sent.
	publisher, ids := withTraceParent(first.TraceParent), wantedIDs{traceID(root), runID(root)}
	_, probe := s.tracer.Start(ids.in(publisher), "invoke_agent")
	p := place{above: trace.SpanContextFromContext(publisher), own: probe.SpanContext().WithSpanID(runID(first.Run))}
	if probe.IsRecording() && probe.SpanContext().SpanID() != ids.span {
		s.warnOfIDs()
	}
	if !p.above.IsValid() {
		p.own = p.own.WithTraceID(ids.trace)
	}
	if started.Parent != nil {
		p.above = p.of(workID(first.ParentRun, agents.Work{Call: started.Parent.CallID}))
	}
	return p
}

// span is one that has ended.
type span struct {
	id       trace.SpanID
	name     string
	kind     trace.SpanKind
	from, to time.Time
	facts    []attribute.KeyValue
	content  []attribute.KeyValue
	// fault is empty unless it failed. The message may quote content.
	fault, message string
}

func (s *spans) emit(p agents.Progress) {
	ended, isEnd := p.Event.Data.(events.RunEnded)
	if !isEnd && p.Attempt == nil && len(p.Calls) == 0 {
		return
	}
	run := s.place(p.First)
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
		s.send(p, run.above.WithTraceID(run.own.TraceID()), s.agent(p, ended))
	}
}

func (s *spans) send(p agents.Progress, parent trace.SpanContext, made span) {
	ctx := wantedIDs{parent.TraceID(), made.id}.in(context.Background())
	if parent.IsValid() {
		ctx = trace.ContextWithSpanContext(ctx, parent)
	}
	_, sent := s.tracer.Start(ctx, made.name, trace.WithSpanKind(made.kind), trace.WithTimestamp(made.from),
		trace.WithAttributes(made.facts...), trace.WithAttributes(made.content...), trace.WithAttributes(
			words("gen_ai.agent.name", p.Event.Agent), words("gen_ai.conversation.id", p.Event.Session), words("keel.run.id", p.Event.Run)))
	if made.fault != "" {
		if !s.content {
			made.message = ""
		}
		sent.SetAttributes(attribute.String("error.type", made.fault))
		sent.SetStatus(codes.Error, strings.ToValidUTF8(made.message, "\uFFFD"))
	}
	if made.to.Before(made.from) { // The two may be from different clocks.
		made.to = made.from
	}
	sent.End(trace.WithTimestamp(made.to))
}
