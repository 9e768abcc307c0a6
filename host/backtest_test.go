package host_test

import (
	"context"
	"encoding/json"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/backtest"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/regress"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/tools"
)

// backtest asks the model about every run under a config, and returns the results by run.
func (r *rig) backtest(candidate string, all ...tools.Tool) map[string]backtest.Result {
	sources := config.Sources{Path: r.write("new.yaml", strings.ReplaceAll(candidate, "$MODEL", r.model.URL)), Tools: all}
	test := &regress.Backtest{}
	var err error
	test.Candidate, err = config.LoadCandidate(sources)
	require.NoError(r.t, err)
	test.Models, err = config.LoadModels(sources, nil)
	require.NoError(r.t, err)
	b, err := bus.New(r.nc)
	require.NoError(r.t, err)
	store := kv.New(b)
	require.NoError(r.t, store.SaveBacktest(r.ctx, backtest.Report{ID: "bt_1"}))
	results := map[string]backtest.Result{}
	for result, err := range test.Run(r.ctx, regress.NewStored(r.client, store, "c").Runs(r.ctx, keel.Filter{}, func() {})) {
		require.NoError(r.t, err)
		results[result.Run] = result
	}
	return results
}

// repeatsAll makes the call that the first prompt spells out, and then repeats all that it was told.
func repeatsAll(req keeltest.Request, reply *keeltest.Reply) {
	name, arguments, isCall := strings.Cut(req.Messages[0].Text, " ")
	system := strings.Join(req.System, "")
	if isCall && len(req.Messages) == 1 && system != "Call nothing." {
		reply.Call(name, arguments)
		return
	}
	reply.Say(system, strings.Join(texts(req.Messages[1:]), "|"))
}

func TestABacktestOfRunsThatPeopleAndHooksHadAPartIn(t *testing.T) {
	const base = `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
agents:
  default:
    model: main/m
    when_busy: steer
    permissions: {tools: {allow: [refund, look, ask_user]}}
    approve: [{tool: refund, void_on: {event: shop.changed, filter: data.id == args.id}}]
`
	var calls atomic.Int32
	counted := func(name string) tools.Tool {
		return tools.Func(name, "", func(_ context.Context, call tools.Call, _ map[string]any) (string, error) {
			calls.Add(1)
			return string(call.Arguments), nil
		})
	}
	all := []tools.Tool{counted("refund"), counted("look")}
	r := newRig(t, repeatsAll)
	r.startWith(base, host.Options{
		Tools: all,
		ToolMiddleware: []tools.Middleware{{Rewrite: func(_ context.Context, call tools.Call) (json.RawMessage, error) {
			return json.RawMessage(strings.Replace(string(call.Arguments), "raw", "clean", 1)), nil
		}}},
		Hooks: []agents.Hook{{
			Answer: func(_ context.Context, _ events.Ref, p events.Prompt) (string, error) {
				return map[string]string{"ping": "pong"}[p.Text], nil
			},
			Check: func(context.Context, events.Ref, *agents.Draft) error { return nil },
		}},
	})
	answered := func(p keel.Prompt) string {
		run := r.prompt(p)
		keeltest.Await[events.AnswerRequested](t, r.follow(run))
		require.NoError(t, r.client.Answer(r.ctx, run, keel.Reply{Output: "blue"}))
		return run
	}
	question := answered(keel.Prompt{Text: `ask_user {"question":"Which?"}`})
	client := answered(keel.Prompt{Text: "pick {}", PromptOptions: events.PromptOptions{ClientTools: []events.ClientTool{{Name: "pick"}}}})
	corrected := r.awaitAsked(keel.Prompt{Text: `refund {"id":1}`})
	require.NoError(t, r.client.Approve(r.ctx, corrected, keel.Verdict{Arguments: []byte(`{"id":2}`)}))
	withdrawn := r.awaitAsked(keel.Prompt{Text: `refund {"id":7}`})
	require.NoError(t, r.nc.Publish("shop.changed", []byte(`{"id":7}`)))
	steered := r.awaitAsked(keel.Prompt{Session: "s", Text: `refund {"id":3}`})
	joined := r.prompt(keel.Prompt{Session: "s", Text: "hurry"})
	require.NoError(t, r.client.Approve(r.ctx, steered, keel.Verdict{}))
	rewritten, hooked := r.prompt(keel.Prompt{Text: `look {"q":"raw"}`}), r.prompt(keel.Prompt{Text: "ping"})
	r.collect(rewritten)
	forked := r.fork(rewritten, keel.Fork{At: 1, Recorded: true})[0].Run
	asked := []string{question, client, corrected, withdrawn, steered, rewritten, forked}
	for _, run := range append(asked, hooked) {
		r.collect(run)
	}
	keeltest.Eventually(t, "the prompt that joined to end", func() bool {
		ended, err := r.client.Ended(r.ctx, joined)
		return err == nil && ended
	})
	callsBefore, requests := calls.Load(), len(r.model.Requests())

	results := r.backtest(base, all...)
	require.Len(t, results, 9)
	for _, result := range results {
		assert.Equal(t, backtest.Same, result.Outcome, result.Input)
	}
	assert.Contains(t, results[joined].Note, steered)

	// Only a rule differs, so the recorded answer comes with the hooks' verdict on it.
	results = r.backtest(strings.Replace(base, "approve: [", "approve: [look, ", 1), all...)
	assert.Equal(t, results[rewritten].Before.Output, results[rewritten].After.Output)
	assert.Empty(t, results[rewritten].Note)
	assert.Len(t, r.model.Requests(), requests)

	results = r.backtest(base+"    system: New.\n", all...)
	for _, run := range asked {
		result := results[run]
		require.Equal(t, []string{"the system prompt changed", "the answer changed"}, result.Causes, result.Input)
		assert.Equal(t, "New."+result.Before.Output, result.After.Output, "the model is told all that it was")
		assert.Contains(t, result.Note, "hooks checked the old answer")
	}
	assert.Contains(t, results[steered].After.Output, "hurry")
	assert.Equal(t, backtest.Same, results[hooked].Outcome)
	assert.Contains(t, r.backtest(base+"    system: Call nothing.\n", all...)[steered].After.Output, "hurry", "a run that ends sooner is still steered")

	results = r.backtest(strings.NewReplacer("when_busy: steer", "", ", void_on: {event: shop.changed, filter: data.id == args.id}", "").Replace(base), all...)
	assert.Contains(t, results[steered].Causes, "would no longer be steered")
	assert.NotContains(t, results[steered].After.Output, "hurry")
	assert.Equal(t, backtest.Diverged, results[withdrawn].Outcome)
	assert.Equal(t, callsBefore, calls.Load())
}
