package host_test

import (
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
)

// startWithModel starts a worker whose agents use the priced model "m", which generate plays, and have the tool "noop".
func (r *rig) startWithModel(agents string, generate func(providers.Request) (events.LLMResponse, error)) {
	model := providers.Func(func(_ context.Context, req providers.Request) (events.LLMResponse, error) { return generate(req) })
	r.startWith("agents:\n"+agents, host.Options{
		Providers: []providers.Service{{Name: "go", Provider: model}},
		Models:    []providers.Model{{Name: "m", Provider: "go", Price: &events.Price{Input: 100, Output: 100}}},
		Tools:     []tools.Tool{tool("noop", func(context.Context, tools.Call) (string, error) { return "", nil })},
	})
}

const plainAgent = "  default:\n    model: m\n    permissions: {tools: {allow: [noop]}}\n"

// thousandTokens is text of about that size.
var thousandTokens = strings.Repeat("seven b", 500)

func TestABudgetHoldsWhateverTheProviderReports(t *testing.T) {
	for name, c := range map[string]struct {
		reported      events.Usage
		budget, spent string
	}{
		"nothing":     {budget: "tokens: 2500", spent: "tokens"},
		"in dollars":  {budget: "dollars: 0.25", spent: "dollars"},
		"only input":  {reported: events.Usage{Input: 7}, budget: "tokens: 1500", spent: "tokens"},
		"only output": {reported: events.Usage{Output: 7}, budget: "tokens: 1000", spent: "tokens"},
		"below zero":  {reported: events.Usage{Input: -1, Output: -1}, budget: "tokens: 2500", spent: "tokens"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, echo)
			r.startWithModel(plainAgent+"    budget: {"+c.budget+"}\n", func(providers.Request) (events.LLMResponse, error) {
				return events.LLMResponse{Text: thousandTokens, ToolCalls: []events.ToolCall{{Name: "noop"}}, Usage: c.reported}, nil
			})
			log := r.run(keel.Prompt{Text: "go"})
			assert.Equal(t, c.spent, log.Ended().Spent)
			assert.True(t, log.Ended().Usage.Estimated)
			responses := keeltest.All[events.LLMResponse](log)
			require.Len(t, responses, 2)
			if c.reported.Input > 0 {
				assert.Equal(t, c.reported.Input, responses[0].Usage.Input)
				assert.Zero(t, responses[0].Usage.EstimatedInput)
			}
			if c.reported.Output > 0 {
				assert.Equal(t, c.reported.Output, responses[0].Usage.Output)
			}
		})
	}
}

func TestReportedUsageIsLeftAsItIs(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, oneAgent)
	assert.Equal(t, events.Usage{Input: 100, Output: 10}, r.run(keel.Prompt{Text: thousandTokens}).Ended().Usage)
}

func TestAttemptsThatWereCutShortCount(t *testing.T) {
	r := newRig(t, echo)
	r.startWithModel(plainAgent+"    budget: {tokens: 1500}\n", func(req providers.Request) (events.LLMResponse, error) {
		if req.Messages[0].Text == "refused" {
			return events.LLMResponse{}, &providers.Error{Fault: providers.Rejected, Message: "no"}
		}
		req.OnDelta(providers.Delta{Text: thousandTokens})
		if req.Messages[0].Text == "final" {
			return events.LLMResponse{}, &providers.Error{Fault: providers.Rejected, Message: "cut"}
		}
		return events.LLMResponse{Usage: events.Usage{Input: 5, Output: 1}}, &providers.Error{Fault: providers.Unavailable, Message: "cut"}
	})
	ended := r.run(keel.Prompt{Text: "again and again"}).Ended()
	assert.Equal(t, events.StatusOverBudget, ended.Status)
	assert.Equal(t, []int{10, 2000}, []int{ended.Usage.Input, ended.Usage.Output})
	assert.True(t, ended.Usage.Estimated)

	ended = r.run(keel.Prompt{Text: "final"}).Ended()
	assert.Equal(t, events.StatusError, ended.Status)
	assert.Equal(t, 1000, ended.Usage.Output)
	assert.Zero(t, r.run(keel.Prompt{Text: "refused"}).Ended().Usage)
}

func TestSummariesAndSubagentsAreEstimatedToo(t *testing.T) {
	r := newRig(t, echo)
	const agents = "  default: {model: m, permissions: {subagents: {allow: [helper]}}}\n  helper: {model: m, memory: {max_messages: 2}}\n"
	r.startWithModel(agents, func(req providers.Request) (events.LLMResponse, error) {
		counted := events.Usage{Input: 1, Output: 1}
		switch {
		case req.Run.Agent == "helper":
			return events.LLMResponse{Text: thousandTokens}, nil
		case len(req.Messages) == 1:
			return events.LLMResponse{ToolCalls: []events.ToolCall{events.NewToolCall("", "agent__helper", `{"task":"x"}`)}, Usage: counted}, nil
		default:
			return events.LLMResponse{Text: "done", Usage: counted}, nil
		}
	})
	usage := r.run(keel.Prompt{Text: "go"}).Ended().Usage
	assert.Equal(t, 1002, usage.Output)
	assert.True(t, usage.Estimated)

	var log keeltest.Log
	for range 2 {
		ref, err := r.client.Prompt(r.ctx, "helper", keel.Prompt{Session: "s", Text: "go"})
		require.NoError(t, err)
		log = r.collect(ref.Run)
	}
	summaries := keeltest.All[events.ContextCompacted](log)
	require.Len(t, summaries, 1)
	assert.Equal(t, 1000, summaries[0].Usage.Output)
	assert.True(t, summaries[0].Usage.Estimated)
}

func TestCompactionGoesOnlyByWhatTheProviderCounted(t *testing.T) {
	r := newRig(t, echo)
	r.startWithModel(plainAgent, func(req providers.Request) (events.LLMResponse, error) {
		if req.Run.Session == "counted" {
			return events.LLMResponse{Text: "ok", Usage: events.Usage{Input: 5000}}, nil
		}
		return events.LLMResponse{Text: "ok"}, nil
	})
	counted := func(session string) int {
		r.run(keel.Prompt{Session: session, Text: thousandTokens})
		run := r.run(keel.Prompt{Session: session, Text: "again"})[0].Run
		return keeltest.All[events.RunStarted](keeltest.Log(r.record(run)))[0].View.Tokens
	}
	assert.Zero(t, counted("estimated"))
	assert.GreaterOrEqual(t, counted("counted"), 5000)
}
