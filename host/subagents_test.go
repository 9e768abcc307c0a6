package host_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

const helperAgents = `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
models:
  m: {provider: main, price: {input: 10000, output: 0}} # a dollar a call
agents:
  helper:
    description: Looks things up.
    model: m
    permissions: {tools: {allow: [look, rm, slow]}, subagents: {allow: [helper]}}
  stranger: {model: m}
  default:
    model: m
    permissions: {subagents: {allow: [helper]}}
`

func TestASubagentHasAFreshSessionAndItsOwnPermissions(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		r := newRigOn(t, server, callsFromPrompt)
		r.start(2, helperAgents, echoTool("look"))
		log := r.run(keel.Prompt{Text: `agent__helper {"task":"look {\"n\":1}"}
			agent__helper {"task":"look {\"n\":2}"}
			look {}
			agent__stranger {"task":"hi"}`})

		assert.Regexp(t, `^\{"n":1\}\|\{"n":2\}\|You are not permitted.*\|You are not permitted`, log.Ended().Output)
		assert.Equal(t, events.Usage{Input: 600, Output: 60, Dollars: 6}, log.Ended().Usage, "a run's usage includes its sub-agents'")
		first := r.model.Requests()[0]
		assert.Equal(t, []string{"agent__helper"}, first.Tools)
		assert.Contains(t, string(first.Body), "Looks things up.")
		assert.Len(t, r.model.Requests()[1].Messages, 1)

		child := r.collect(keeltest.All[events.ToolCall](log)[0].ChildRun)
		for _, e := range child {
			assert.Equal(t, []string{"helper", log[0].Run}, []string{e.Agent, e.ParentRun})
		}
		assert.NotEqual(t, log[0].Session, child[0].Session)
	})
}

func TestSubagentsStopAtADepthOfFour(t *testing.T) {
	r := newRig(t, calling("agent__helper", `{"task":"deeper"}`))
	r.start(2, helperAgents)
	assert.Contains(t, r.run(keel.Prompt{Text: "go"}).Ended().Output, "only to a depth of 4")
	assert.Len(t, r.runs(keel.Filter{Agent: "helper", Status: events.StatusCompleted}), 4)
	assert.NotContains(t, r.model.Requests()[4].Tools, "agent__helper")
}

func TestCancelCascades(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	r.start(2, helperAgents)
	run := r.prompt(keel.Prompt{Text: `agent__helper {"task":"agent__helper {\"task\":\"rm {\\\"path\\\":\\\"x\\\"}\"}"}`})
	grandchild := r.awaitApprovals(1)[0].Run
	require.NoError(t, r.client.Cancel(r.ctx, run, events.CancelRequested{By: "ann"}))

	assert.InDelta(t, 3, r.collect(run).Ended().Usage.Dollars, 1e-9)
	assert.Len(t, r.runs(keel.Filter{Status: events.StatusCancelled}), 3)
	assert.Equal(t, "ann", keeltest.All[events.CancelRequested](r.collect(grandchild))[0].By)
}

func TestAChildThatFailsIsAnErrorForItsParentToHandle(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	r.start(1, helperAgents)
	run := r.prompt(keel.Prompt{Text: `agent__helper {"task":"rm {\"path\":\"x\"}"}`})
	require.NoError(t, r.client.Cancel(r.ctx, r.awaitApprovals(1)[0].Run, events.CancelRequested{}))
	ended := r.collect(run).Ended()
	assert.Equal(t, []any{events.StatusCompleted, "The agent did not finish (cancelled)."}, []any{ended.Status, ended.Output})
}

func TestABudgetCoversChildren(t *testing.T) {
	for limit, budget := range map[string]string{"tokens": "{tokens: 750}", "dollars": "{dollars: 6.5}"} {
		t.Run(limit, func(t *testing.T) {
			r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
				if req.Prompt() == "go" {
					reply.Call("agent__helper", `{"task":"a"}`, "agent__helper", `{"task":"b"}`)
				} else {
					reply.Call("look", "{}")
				}
			})
			r.start(2, helperAgents+"    budget: "+budget, echoTool("look"))
			ended := r.run(keel.Prompt{Text: "go"}).Ended()
			assert.Equal(t, []any{events.StatusOverBudget, limit}, []any{ended.Status, ended.Spent})
			assert.Len(t, r.model.Requests(), 1+3+3, "the children share what the parent left")
			assert.Equal(t, 700, ended.Usage.Input)
		})
	}
}

func TestABudgetOfTimeCountsWorkAndNoWaiting(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	r.start(1, strings.Replace(helperAgents, "{subagents: {allow: [helper]}}", "{subagents: {allow: [helper]}, tools: {allow: [sleep]}}", 1)+"    budget: {time: 2s}",
		tool("slow", func(ctx context.Context, _ tools.Call) (string, error) { return "", bus.Pause(ctx, 2*time.Second) }))
	waiting, working := r.prompt(keel.Prompt{Text: `sleep {"ms":2500}`}), r.prompt(keel.Prompt{Text: `agent__helper {"task":"slow {}"}`})
	assert.Equal(t, events.StatusCompleted, r.collect(waiting).Ended().Status)
	assert.Equal(t, "time", r.collect(working).Ended().Spent)
}

func TestABudgetInDollarsNeedsEveryPrice(t *testing.T) {
	r := newRig(t, func(_ keeltest.Request, reply *keeltest.Reply) { reply.Fail(500, "down") })
	config := helperAgents + "    budget: {dollars: 1}\n"
	_, err := host.Start(r.ctx, r.options(strings.Replace(config, "model: m\n", "model: main/free\n", 1), host.Options{}))
	require.ErrorContains(t, err, "keel.yaml:15: agents.default.budget: a budget in dollars needs the price of main/free")

	config += "    fallback: [main/free]"
	r.start(1, strings.Replace(config, "stranger: {model: m}", "stranger: {model: main/free}", 1))
	assert.Contains(t, r.ask("default", `{"text":"go","model":"main/free"}`).Error.Message, "needs the price")
	assert.Equal(t, events.StatusError, r.ask("default", "go").Status)
	assert.Len(t, r.model.Requests(), 1, "a fallback that cannot be counted is passed over")
}
