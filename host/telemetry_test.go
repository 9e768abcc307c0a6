package host_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

// scrape sums each series over some hosts.
func (r *rig) scrape(hosts ...*host.Host) map[string]float64 {
	sums := map[string]float64{}
	for _, h := range hosts {
		request, page := httptest.NewRequest(http.MethodGet, "http://127.0.0.1/metrics", nil), httptest.NewRecorder()
		request.RemoteAddr = "127.0.0.1:1"
		request.Header.Set("Authorization", "Bearer "+h.HTTPToken())
		h.Handler().ServeHTTP(page, request)
		require.Equal(r.t, http.StatusOK, page.Code, page.Body)
		for line := range strings.Lines(page.Body.String()) {
			if cut := strings.LastIndex(line, " "); strings.HasPrefix(line, "keel_") {
				value, err := strconv.ParseFloat(strings.TrimSpace(line[cut:]), 64)
				require.NoError(r.t, err)
				sums[line[:cut]] += value
			}
		}
	}
	return sums
}

func (r *rig) awaitSeries(series string, want float64, hosts ...*host.Host) map[string]float64 {
	r.t.Helper()
	var sums map[string]float64
	keeltest.Eventually(r.t, fmt.Sprint(series, " to be ", want), func() bool { sums = r.scrape(hosts...); return sums[series] == want })
	return sums
}

const meteredAgents = `
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
models:
  m: {provider: main, price: {input: 1, output: 2}}
agents:
  default: {model: m, permissions: {tools: {allow: [look]}, subagents: {allow: [middle]}}}
  middle: {model: m, permissions: {subagents: {allow: [last]}}}
  last: {model: m, permissions: {tools: {allow: [look]}}}
`

// delegating is a model that hands a task down through meteredAgents.
func delegating(req keeltest.Request, reply *keeltest.Reply) {
	switch prompt := req.Prompt(); {
	case req.Results() != nil:
		reply.Say("done")
	case prompt == "middle":
		reply.Call("agent__last", `{"task": "last"}`)
	case prompt == "last":
		reply.Call("look", "{}")
	default:
		reply.Call("agent__middle", `{"task": "middle"}`, "made_up_"+prompt, "{}")
	}
}

func TestMetricsCountOnceOverAllHostsUnderBoundedLabels(t *testing.T) {
	var failed atomic.Bool
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if failed.Swap(true) {
			delegating(req, reply)
		} else {
			reply.Fail(http.StatusServiceUnavailable, "busy")
		}
	})
	opts := host.Options{Tools: []tools.Tool{constantTool("look", "ok")}}
	hosts := []*host.Host{r.startWith(meteredAgents, opts), r.startWith(meteredAgents, opts)}
	var runs []string
	for i := range 4 {
		runs = append(runs, r.prompt(keel.Prompt{Text: fmt.Sprint("private", i), Session: fmt.Sprint("private", i)}))
	}
	var usage events.Usage
	for _, run := range runs {
		usage = usage.Plus(r.collect(run).Ended().Usage)
	}
	r.ask("private9", "hi")
	r.awaitSeries(`keel_runs_total{agent="(unknown)",status="error"}`, 1, hosts...)
	sums := r.awaitSeries(`keel_run_duration_seconds_count{agent="default"}`, 4, hosts...)

	var input, dollars float64
	for _, agent := range []string{"default", "middle", "last"} {
		of := func(series string) float64 { return sums[fmt.Sprintf(series, agent)] }
		assert.Equal(t, []float64{4, 4, 8, 8}, []float64{
			of("keel_runs_started_total{agent=%q}"), of(`keel_runs_total{agent=%q,status="completed"}`),
			of("keel_step_duration_seconds_count{agent=%q}"), of(`keel_model_calls_total{agent=%q,model="main/m",outcome="ok"}`),
		}, agent)
		input += of(`keel_tokens_total{agent=%q,kind="input",model="main/m"}`)
		dollars += of(`keel_dollars_total{agent=%q,model="main/m"}`)
	}
	assert.EqualValues(t, usage.Input, input)
	assert.InEpsilon(t, usage.Dollars, dollars, 1e-9)
	assert.EqualValues(t, 1, sums[`keel_model_retries_total{agent="default",model="main/m"}`])
	assert.EqualValues(t, 1, sums[`keel_model_calls_total{agent="default",model="main/m",outcome="unavailable"}`])
	assert.EqualValues(t, 4, sums[`keel_tool_calls_total{agent="last",status="ok",tool="look"}`])
	assert.EqualValues(t, 4, sums[`keel_tool_calls_total{agent="default",status="error",tool="(unknown)"}`])
	for series := range sums {
		assert.NotContains(t, series, "private")
	}
}

func TestMetricsShowTheBacklogAndATriggersLag(t *testing.T) {
	r := newRig(t, calling("hold", "{}"))
	r.writeSkill("greet", "trigger: {type: event, event: shop.opened}", "x")
	release := make(chan struct{})
	hold := tool("hold", func(ctx context.Context, _ tools.Call) (string, error) {
		select {
		case <-release:
		case <-ctx.Done():
		}
		return "", nil
	}, tools.Idempotent())
	h := r.startWith(agentWithSkills, host.Options{Tools: []tools.Tool{hold}})
	require.NoError(t, r.client.PauseTrigger(r.ctx, "greet"))
	r.awaitSeries(`keel_trigger_running{trigger="greet"}`, 0, h)
	for range 3 {
		r.prompt(keel.Prompt{Text: "hi", Session: "ann"})
	}
	r.awaitSeries(`keel_backlog_tool_calls{tool="hold"}`, 1, h)
	r.awaitSeries(`keel_backlog_prompts{agent="default"}`, 3, h)
	close(release)
	assert.EqualValues(t, 1, r.awaitSeries(`keel_backlog_prompts{agent="default"}`, 0, h)["keel_store_up"])

	// An event may get in before the trigger has heard of the pause.
	keeltest.Eventually(t, "a lag", func() bool {
		require.NoError(t, r.nc.Publish("shop.opened", nil))
		return r.scrape(h)[`keel_trigger_lag{trigger="greet"}`] >= 3
	})
}

func TestAProgramsOwnProviderKeepsOrDropsWholeTraces(t *testing.T) {
	r := newRig(t, delegating)
	exporter := tracetest.NewInMemoryExporter()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSyncer(exporter), sdktrace.WithIDGenerator(host.SpanIDs()),
		sdktrace.WithSampler(sdktrace.ParentBased(sdktrace.TraceIDRatioBased(0.5))))
	look := tool("look", func(ctx context.Context, _ tools.Call) (string, error) {
		_, span := provider.Tracer("shop").Start(ctx, "query")
		span.End()
		return "ok", nil
	})
	opts := host.Options{Tools: []tools.Tool{look}, TracerProvider: provider}
	hosts := []*host.Host{r.startWith(meteredAgents, opts), r.startWith(meteredAgents, opts)}
	var runs []string
	for i := range 8 { // The ids fix the runs, and so which traces are kept.
		runs = append(runs, r.prompt(keel.Prompt{Text: "hi", ID: fmt.Sprint(i)}))
	}
	for _, run := range runs {
		r.collect(run)
	}
	for _, h := range hosts {
		require.NoError(t, h.Close())
	}

	names, traces := map[trace.SpanID]string{}, map[trace.TraceID][]string{}
	for _, span := range exporter.GetSpans() {
		names[span.SpanContext.SpanID()] = span.Name
	}
	for _, span := range exporter.GetSpans() {
		id := span.SpanContext.TraceID()
		traces[id] = append(traces[id], names[span.Parent.SpanID()]+" > "+span.Name)
		if span.Name == "chat m" {
			assert.Contains(t, span.Attributes, attribute.String("gen_ai.provider.name", "main"))
		}
	}
	assert.NotEmpty(t, traces)
	assert.Less(t, len(traces), len(runs))
	for _, edges := range traces {
		assert.ElementsMatch(t, []string{
			" > invoke_agent default", "invoke_agent default > chat m", "invoke_agent default > chat m",
			"invoke_agent default > execute_tool (unknown)", "invoke_agent default > execute_tool agent__middle",
			"execute_tool agent__middle > invoke_agent middle", "invoke_agent middle > chat m", "invoke_agent middle > chat m",
			"invoke_agent middle > execute_tool agent__last",
			"execute_tool agent__last > invoke_agent last", "invoke_agent last > chat m", "invoke_agent last > chat m",
			"invoke_agent last > execute_tool look", "execute_tool look > query",
		}, edges)
	}
}

func TestWithTracesOffTheTraceParentPassesThrough(t *testing.T) {
	const publisher = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
	r := newRig(t, calling("tell", "{}"))
	r.start(1, oneAgent, tool("tell", func(_ context.Context, call tools.Call) (string, error) { return call.TraceParent, nil }))
	assert.Equal(t, publisher, r.run(keel.Prompt{Text: "hi", TraceParent: publisher}).Ended().Output)
}
