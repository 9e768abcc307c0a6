package host_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/service"
)

// waitingAgents gives the default agent a sub-agent. Both may wait on shop.>.
var waitingAgents = strings.Replace(agentWithSkills, "tools:", "subagents: {allow: [helper]}, tools:", 1) + `    wait_on: [shop.>]
  helper:
    model: main/m
    permissions: {tools: {allow: ["*"]}}
    wait_on: [shop.>]
`

// runsByDepth returns how many runs reached a model, by depth, once nothing more can start.
// It fails as soon as there are more than limit, since a loop would never come to rest.
func (r *rig) runsByDepth(limit int) (byDepth map[int]int) {
	r.t.Helper()
	before := -1
	keeltest.Eventually(r.t, "the chain to come to rest", func() bool {
		triggers, err := r.client.Triggers(r.ctx)
		require.NoError(r.t, err)
		runs, busy := r.runs(keel.Filter{}), false
		require.LessOrEqual(r.t, len(runs), limit)
		for _, t := range triggers {
			busy = busy || t.Lag > 0
		}
		for _, err := range r.bus().Inbox.List(r.ctx, "", 0) {
			require.NoError(r.t, err)
			busy = true
		}
		atRest := !busy && len(runs) == before
		before = len(runs)
		if busy {
			before = -1
		}
		return atRest
	})
	byDepth = map[int]int{}
	for _, run := range r.runs(keel.Filter{}) {
		log := r.collect(run.ID)
		if started := log[0].Data.(events.RunStarted); started.Refused == "" && started.Parent == nil {
			byDepth[log[0].TriggerDepth]++
		}
	}
	return byDepth
}

func runsBeyondDepthOne(byDepth map[int]int) (n int) {
	for depth, runs := range byDepth {
		if depth > 1 {
			n += runs
		}
	}
	return n
}

func TestOneCauseStartsABoundedNumberOfRuns(t *testing.T) {
	const limit = 6
	for name, c := range map[string]struct {
		triggers []string
		// calls are the tools that each run of the default agent calls.
		calls []string
		hook  bool
	}{
		"run events":          {triggers: []string{"event: keel.run.default.>"}},
		"replies as prompts":  {triggers: []string{"event: keel.run.default.*.*.run.ended, reply: keel.prompt.default"}},
		"replies as events":   {triggers: []string{"event: ping, reply: ping", "event: ping, reply: ping", "event: ping, reply: ping"}},
		"sub-agents":          {triggers: []string{"event: keel.run.helper.*.*.run.*"}, calls: []string{"agent__helper", `{"task":"help"}`}},
		"a tool's events":     {triggers: []string{"event: ping"}, calls: []string{"emit", "{}", "emit", "{}"}},
		"a tool's prompts":    {triggers: []string{"event: ping"}, calls: []string{"prompt", "{}", "prompt", "{}"}},
		"a service's subject": {triggers: []string{"event: ping"}, calls: []string{"ping", "{}", "ping", "{}"}},
		"a hook's events":     {triggers: []string{"event: ping", "event: ping"}, hook: true},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
				if c.calls == nil || req.Results() != nil || req.Prompt() == "help" {
					reply.Say("done")
				} else {
					reply.Call(c.calls...)
				}
			})
			for i, trigger := range c.triggers {
				r.writeSkill(fmt.Sprint("s", i), fmt.Sprintf("trigger: {type: event, per_cause: %d, %s}", limit, trigger), "x")
			}
			emit := func(ctx context.Context) error {
				_, err := r.client.Emit(ctx, "ping", keel.Emission{})
				return err
			}
			_, err := r.nc.Subscribe("ping", func(msg *nats.Msg) { _ = msg.Respond(nil) })
			require.NoError(t, err)
			ping, err := service.New(events.ToolSpec{Name: "ping", Description: "Pings.", Parameters: []byte(`{"type":"object"}`)}, r.nc, "ping")
			require.NoError(t, err)
			opts := host.Options{Tools: []tools.Tool{
				ping,
				tool("emit", func(ctx context.Context, _ tools.Call) (string, error) { return "", emit(ctx) }),
				tool("prompt", func(ctx context.Context, _ tools.Call) (string, error) {
					_, err := r.client.Prompt(ctx, "", keel.Prompt{Text: "again"})
					return "", err
				}),
			}}
			if c.hook {
				opts.Hooks = []agents.Hook{{After: func(ctx context.Context, _ events.Ref, _ events.RunEnded) { assert.NoError(t, emit(ctx)) }}}
			}
			r.startWith(waitingAgents, opts)

			if strings.Contains(c.triggers[0], "ping") {
				require.NoError(t, emit(r.ctx))
			} else {
				r.prompt(keel.Prompt{Text: "go"})
			}
			assert.Equal(t, limit, runsBeyondDepthOne(r.runsByDepth(5*limit)))
		})
	}
}

func TestTheDefaultBoundIsForEachCause(t *testing.T) {
	keeltest.Heavy(t)
	r := newRig(t, func(_ keeltest.Request, reply *keeltest.Reply) { reply.Say("done") })
	r.writeSkill("loop", "trigger: {type: event, event: keel.run.default.>}", "x")
	r.writeSkill("first", "trigger: {type: event, event: order, agent: other, reply: checked}", "x")
	r.writeSkill("second", "trigger: {type: event, event: checked, agent: other}", "x")
	r.start(2, agentWithSkills+"  other:\n    model: main/m\n    permissions: {skills: {allow: ['*']}}\n")

	const orders = chain.DefaultRuns + 1
	for range orders {
		require.NoError(t, errors.Join(r.nc.Publish("order", nil), r.nc.Flush()))
	}
	r.prompt(keel.Prompt{Text: "go"})
	r.awaitTrigger("second", func(t keel.Trigger) bool { return t.Fired+t.Errors == orders })
	assert.Equal(t, orders+chain.DefaultRuns, runsBeyondDepthOne(r.runsByDepth(4*orders)))
	assert.Contains(t, r.awaitTrigger("loop", func(t keel.Trigger) bool { return t.Errors > 0 }).LastError, "per_cause")
}
