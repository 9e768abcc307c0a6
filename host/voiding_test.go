package host_test

import (
	"context"
	"encoding/json"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

const voidedAgent = oneAgent + `    approve:
      - {tool: "*", void_on: {event: shop.changed, filter: data.id == args.id}}
`

// awaitAsked sends a prompt for [callsFromPrompt], and returns its run once that waits for approval.
func (r *rig) awaitAsked(p keel.Prompt) string {
	run := r.prompt(p)
	keeltest.Await[events.ApprovalRequested](r.t, r.follow(run))
	return run
}

// resultOf returns the first result in a run, once that has ended.
func (r *rig) resultOf(run string) events.ToolResult {
	r.t.Helper()
	return keeltest.All[events.ToolResult](r.collect(run))[0]
}

func TestAnEventWithdrawsAWaitingApproval(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		r := newRigOn(t, server, callsFromPrompt)
		r.start(2, voidedAgent, echoTool("refund"))
		publish := func(body string) { require.NoError(t, r.nc.Publish("shop.changed", []byte(body))) }
		acme := events.PromptOptions{Caller: events.Caller{Tenant: "acme", User: "ann"}}
		stale, fresh := r.awaitAsked(keel.Prompt{Text: `refund {"id":7}`}), r.awaitAsked(keel.Prompt{Text: `refund {"id":8}`, PromptOptions: acme})
		publish(`{"specversion":"1.0","id":"e1","source":"/shop","type":"changed","tenant":"globex","data":{"id":8}}`)
		publish(`{"id":7,"status":"returned"}`)

		result := r.resultOf(stale)
		assert.Equal(t, events.ToolDenied, result.Status)
		assert.True(t, result.Withdrawn)
		assert.Contains(t, r.collect(stale).Ended().Output, `"status":"returned"`, "the model is shown the event")
		assert.ErrorIs(t, r.client.Approve(r.ctx, stale, keel.Verdict{}), keel.ErrNotWaiting)
		r.answer(true)
		assert.Equal(t, events.ToolOK, r.resultOf(fresh).Status, "neither another order's event counts, nor another tenant's")

		again := r.awaitAsked(keel.Prompt{Text: `refund {"id":7}`})
		r.answer(true)
		assert.Equal(t, events.ToolOK, r.resultOf(again).Status, "an event from before the question does not count")

		doubted := r.awaitAsked(keel.Prompt{Text: `refund {"id":9}`})
		publish(`{"order":"somebody's secret"}`)
		result = r.resultOf(doubted)
		assert.True(t, result.Withdrawn, "a filter that fails lets nothing through")
		assert.NotContains(t, result.Output, "secret")
	})
}

func TestTheLastCheckNeedsNoProcessWithTriggers(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	publish := r.shopStream()
	all := []tools.Tool{echoTool("refund"), echoTool("look", tools.Idempotent())}
	start := func(role host.Role) {
		r.startWith(strings.Replace(voidedAgent, "data.id == args.id", `"data.id == args.?id.orValue(4)"`, 1), host.Options{Tools: all, Roles: []host.Role{role}})
	}
	start(host.RoleAgents)
	var runs []string
	for _, call := range []string{`refund {"id":1}`, `look {"id":2}`, `refund {"id":30}`, `sleep {"ms":0}`} {
		runs = append(runs, r.awaitAsked(keel.Prompt{Text: call}))
	}
	publish("shop.changed", `{"id":3}`)
	publish("shop.changed", `{"id":4}`)
	for i, run := range runs {
		var verdict keel.Verdict
		if i == 2 {
			verdict.Arguments = json.RawMessage(`{"id":3}`)
		}
		require.NoError(t, r.client.Approve(r.ctx, run, verdict))
	}
	// These come once the calls have been approved and dispatched.
	keeltest.Await[events.ToolCall](t, r.follow(runs[0]))
	keeltest.Await[events.ToolCall](t, r.follow(runs[1]))
	publish("shop.changed", `{"id":1}`)
	publish("shop.changed", `{"id":2}`)
	start(host.RoleTools)

	for _, run := range runs {
		log := r.collect(run)
		assert.True(t, keeltest.All[events.ToolResult](log)[0].Withdrawn, log[0].Data)
		assert.Empty(t, keeltest.All[events.ToolStart](log))
	}
}

func TestAnEventWhileKeelIsDownWithdrawsTheApproval(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	publish := r.shopStream()
	opts := host.Options{Tools: []tools.Tool{echoTool("refund")}}
	first := r.startWith(voidedAgent, opts)
	run := r.awaitAsked(keel.Prompt{Text: `refund {"id":7}`})
	keeltest.Eventually(t, "the watch", func() bool { return r.stream("KV_KEEL_WAITS").CachedInfo().State.Msgs > 0 })
	require.NoError(t, first.Close())
	publish("shop.changed", `{"id":7}`)
	r.startWith(oneAgent, opts) // The run keeps the rule that it pinned.

	assert.True(t, r.resultOf(run).Withdrawn)
}

func TestAToolsOwnEventDoesNotWithdrawItsApproval(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	publish := r.shopStream()
	witness := make(chan string, 1)
	r.start(1, voidedAgent, echoTool("refund"), tools.Func("change", "", func(context.Context, tools.Call, map[string]any) (string, error) {
		publish("shop.changed", `{"id":7}`)
		r.resultOf(<-witness) // The event has been delivered.
		publish("shop.changed", `{"id":8}`)
		r.resultOf(<-witness) // And to all of its watches.
		return "changed", nil
	}, tools.Idempotent()))
	run := r.awaitAsked(keel.Prompt{Text: `change {"id":7}`})
	same, later := r.awaitAsked(keel.Prompt{Text: `refund {"id":7}`}), r.awaitAsked(keel.Prompt{Text: `refund {"id":8}`})
	witness <- same
	require.NoError(t, r.client.Approve(r.ctx, run, keel.Verdict{}))
	witness <- later

	assert.Equal(t, "changed", r.resultOf(run).Output)
}

func TestAVoidOnThatCannotWorkFailsTheStart(t *testing.T) {
	r := newRig(t, ok)
	for written, why := range map[string]string{
		`{filter: "true"}`:                    "needs an event",
		`{event: "shop..x"}`:                  "shop..x",
		`{event: shop.x, filter: order == 7}`: "order",
		`{event: shop.x, filter: 1 + 1}`:      "true or false",
	} {
		_, err := host.Start(r.ctx, r.options(oneAgent+"    approve: [{tool: refund, void_on: "+written+"}]\n", host.Options{}))
		assert.ErrorContains(t, err, "void_on")
		assert.ErrorContains(t, err, why)
	}
}

func TestAnApprovalIsWithdrawnIfItsEventsCannotBeRead(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	r.shopStream()
	r.startWith(voidedAgent, host.Options{Tools: []tools.Tool{echoTool("refund")}, Roles: []host.Role{host.RoleAgents, host.RoleTools}})
	run := r.awaitAsked(keel.Prompt{Text: `refund {"id":7}`})
	config := r.stream("SHOP").CachedInfo().Config
	config.SubjectTransform = &jetstream.SubjectTransformConfig{Source: "shop.>", Destination: "moved.>"}
	_, err := r.jetStream().UpdateStream(r.ctx, config)
	require.NoError(t, err)
	if err := r.client.Approve(r.ctx, run, keel.Verdict{}); err != nil {
		require.ErrorIs(t, err, keel.ErrNotWaiting) // The first look came after the change.
	}

	assert.Contains(t, r.resultOf(run).Output, "cannot be read")
}
