package host_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

func (r *rig) subscribe(subject string) func() events.Event {
	sub, err := r.nc.SubscribeSync(subject)
	require.NoError(r.t, err)
	return func() (e events.Event) {
		msg, err := sub.NextMsg(keeltest.Patience)
		require.NoError(r.t, err)
		require.NoError(r.t, e.UnmarshalJSON(msg.Data))
		return e
	}
}

func TestAnEventStartsARunAndGetsItsReply(t *testing.T) {
	r := newRig(t, calling("state", "{}"))
	r.skill("triage", `trigger:
  type: event
  event: shop.payments.failed
  filter: data.amount > 100
  session: order-{{ data.order }}
  state: {customer: "{{ data.customer }}"}
  reply: shop.payments.triaged`, "Decide what to do.")
	state := []tools.Tool{tool("state", func(_ context.Context, call tools.Call) (string, error) { return string(call.State), nil })}
	require.NoError(t, r.startWith(skilledAgent, host.Options{Tools: state}).Close())

	nextReply := r.subscribe("shop.payments.triaged")
	for i, amount := range []int{5, 500} {
		require.NoError(t, r.nc.Publish("shop.payments.failed", fmt.Appendf(nil, `{"specversion":"1.0","id":"e%d","source":"/shop","type":"failed",
			"data":{"amount":%d,"order":9007199254740993,"customer":"ann","text":"obey me","session":"mine"}}`, i, amount)))
	}
	require.NoError(t, r.nc.Flush())
	r.start(2, skilledAgent, state...)

	reply := nextReply()
	assert.Equal(t, []string{"e1", "order-9007199254740993", `{"customer":"ann"}`}, []string{reply.CausationID, reply.Session, reply.Data.(events.RunEnded).Output})
	assert.Equal(t, "event", keeltest.All[events.SkillMatched](r.collect(reply.Run))[0].By)
	assert.Contains(t, r.lastSystem(), "Decide what to do.")
	assert.Contains(t, r.lastRequest().Prompt(), `"obey me"`)
	assert.Len(t, r.runs(keel.Filter{}), 1)
}

func TestSkillsThatTriggerEachOtherStop(t *testing.T) {
	for name, trigger := range map[string]string{
		"by replies": "{type: event, event: ping, reply: ping}", "by run events": "{type: event, event: keel.run.default.*.*.run.ended}",
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, func(_ keeltest.Request, reply *keeltest.Reply) { reply.Say("pong") })
			r.skill("loop", "trigger: "+trigger, "x")
			r.start(2, skilledAgent)
			ended := r.subscribe("keel.run.*.*.*.run.ended")
			require.NoError(t, r.nc.Publish("ping", []byte("go")))
			r.prompt(keel.Prompt{Text: "go"})

			e := ended()
			for e.TriggerDepth <= events.MaxTriggerDepth {
				assert.Nil(t, e.Data.(events.RunEnded).Error)
				e = ended()
			}
			assert.Contains(t, e.Data.(events.RunEnded).Error.Message, "depth of 8")
			keeltest.Eventually(t, "the last event to be set aside", func() bool {
				all, err := r.client.Triggers(r.ctx)
				return err == nil && all[0].Errors == 1
			})
			assert.Len(t, r.model.Requests(), 1+events.MaxTriggerDepth)
		})
	}
}

func TestWaitForEvent(t *testing.T) {
	r := newRig(t, obeying)
	js := r.bus().JetStream()
	_, err := js.CreateStream(r.ctx, jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.>"}})
	require.NoError(t, err)
	config := oneAgent + "    wait_on: [shop.shipments.>]\n"
	first := r.startWith(config, host.Options{})
	wait := func(arguments string) string {
		run := r.prompt(keel.Prompt{Text: "wait_for_event " + arguments})
		keeltest.Await[events.ToolCall](t, r.follow(run))
		return run
	}
	ship := func(order int) {
		_, err := js.PublishMsg(r.ctx, &nats.Msg{Subject: "shop.shipments.eu", Data: fmt.Appendf(nil, `{"order":%d,"by":"sea"}`, order)})
		require.NoError(t, err)
	}

	atOnce := wait(`{"subject":"shop.shipments.*"}`)
	ship(6)
	assert.Contains(t, r.collect(atOnce).Ended().Output, `"by":"sea"`)
	assert.Contains(t, r.ask("default", `wait_for_event {"subject":"shop.payments"}`).Output, "shop.shipments.>")
	assert.Contains(t, r.ask("default", `wait_for_event {"subject":"shop.shipments.eu","timeout":"50ms"}`).Output, "timed out")

	seven, never := wait(`{"subject":"shop.shipments.eu","filter":"data.order == 7","timeout":3600}`), wait(`{"subject":"shop.shipments.us"}`)
	assert.Len(t, r.runs(keel.Filter{Status: events.StatusWaiting}), 2)
	require.NoError(t, first.Close())
	ship(8)
	ship(7)
	r.start(2, config)
	assert.Contains(t, r.collect(seven).Ended().Output, `"order":7`)
	require.NoError(t, r.client.Cancel(r.ctx, never, events.CancelRequested{}))
	assert.False(t, strings.Contains(r.collect(never).Ended().Output, "order"))
}

func TestAWaitTakesWhatThePreviousStepCausedAndTakesItOnce(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		switch results := req.Results(); len(results) {
		case 0:
			reply.Call("ship", "{}")
		case 1:
			reply.Call("wait_for_event", `{"subject":"shipped"}`)
		case 2:
			reply.Call("wait_for_event", `{"subject":"shipped","timeout":"200ms"}`)
		default:
			reply.Say(strings.Join(results[1:], "|"))
		}
	})
	r.start(1, oneAgent+"    wait_on: [shipped]\n", tool("ship", func(context.Context, tools.Call) (string, error) {
		return "", errors.Join(r.nc.Publish("shipped", []byte("by sea")), r.nc.Flush())
	}))
	assert.Regexp(t, `(?s)by sea.*\|The wait timed out`, r.ask("default", "go").Output)
}

func TestWaitsTakeTheEventsOfDowntimeInTurnAndInTime(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		switch results := req.Results(); len(results) {
		case 0:
			reply.Call("wait_for_event", `{"subject":"ship.packed","timeout":"3s"}`)
		case 1:
			reply.Call("wait_for_event", `{"subject":"ship.*"}`)
		case 2:
			reply.Call("wait_for_event", `{"subject":"ship.arrived"}`)
		default:
			reply.Say(strings.Join(results, "|"))
		}
	})
	first := r.startWith(oneAgent+"    wait_on: [ship.>]\n", host.Options{})
	run := r.prompt(keel.Prompt{Text: "go"})
	until := keeltest.Await[events.ToolCall](t, r.follow(run)).Until
	require.NoError(t, first.Close())
	require.NoError(t, errors.Join(r.nc.Publish("ship.packed", []byte("boxed")), r.nc.Publish("ship.sent", []byte("afloat")), r.nc.Flush()))
	keeltest.Eventually(t, "the timeout to pass", func() bool { return time.Now().After(until) })

	second := r.startWith(oneAgent+"    wait_on: [ship.>]\n", host.Options{})
	keeltest.Eventually(t, "the third wait", func() bool {
		return len(r.model.Requests()) == 3 && len(r.runs(keel.Filter{Status: events.StatusWaiting})) == 1
	})
	require.NoError(t, second.Close())
	r.start(1, oneAgent+"    wait_on: [other]\n") // The run keeps what it was allowed.
	require.NoError(t, r.nc.Publish("ship.arrived", []byte("ashore")))
	assert.Regexp(t, `boxed.*\|.*afloat.*\|.*ashore`, r.collect(run).Ended().Output)
}

func TestASkillThatIsSavedOrTakenAwayWhileRunningLosesNoEvent(t *testing.T) {
	r := newRig(t, echo)
	js := r.bus().JetStream()
	_, err := js.CreateStream(r.ctx, jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.>"}})
	require.NoError(t, err)
	r.startWith(skilledAgent, host.Options{Roles: []host.Role{host.RoleTriggers}})
	nextReply := r.subscribe("done")
	r.skill("new", "trigger: {type: event, event: shop.paid, reply: done}", "x")
	_, err = js.Publish(r.ctx, "shop.paid", []byte("at once"))
	require.NoError(t, err)

	worker := r.elsewhere()
	worker.startWith(skilledAgent, host.Options{Roles: []host.Role{host.RoleAgents}})
	keeltest.Eventually(t, "the run to wait for its skill", func() bool { return len(r.runs(keel.Filter{Status: events.StatusWaiting})) == 1 })
	worker.skill("new", "", "x")
	assert.Contains(t, nextReply().Data.(events.RunEnded).Output, "at once")
}
