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

func TestAWaitTakesWhatCameWhileItsRunWasQueued(t *testing.T) {
	waitFor := func(subject string) []string {
		return []string{"wait_for_event", `{"subject":"` + subject + `","timeout":"5s"}`}
	}
	look, help := []string{"look", "{}"}, []string{"agent__helper", `{"task":"help"}`}
	prompt := func(r *rig, _ func(string, string)) { r.prompt(keel.Prompt{Text: "go"}) }
	for name, c := range map[string]struct {
		ask   func(r *rig, publish func(subject, body string))
		steps [][]string
		want  string
	}{
		"at once":                {prompt, [][]string{waitFor("shop.paid")}, "first"},
		"after other steps":      {prompt, [][]string{look, look, waitFor("shop.paid")}, "first"},
		"in turn":                {prompt, [][]string{waitFor("shop.paid"), waitFor("shop.*")}, "first.*second"},
		"in another order":       {prompt, [][]string{waitFor("shop.sent"), waitFor("shop.paid")}, "third.*first"},
		"in sub-agents, in turn": {prompt, [][]string{help, help}, "first.*second"},
		"in no session yet": {func(r *rig, _ func(string, string)) {
			_, err := r.bus().JetStream().Publish(r.ctx, "keel.prompt.default", []byte("go"))
			require.NoError(r.t, err)
		}, [][]string{waitFor("shop.paid")}, "first"},
		"as a trigger's backlog": {func(_ *rig, publish func(string, string)) { publish("shop.ordered", "go") }, [][]string{waitFor("shop.*")}, "first"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
				steps, results := c.steps, req.Results()
				if req.Prompt() == "help" {
					steps = [][]string{waitFor("shop.paid")}
				}
				if len(results) < len(steps) {
					reply.Call(steps[len(results)]...)
				} else {
					reply.Say(strings.Join(results, "|"))
				}
			})
			publish := r.shopStream()
			r.writeSkill("s", "trigger: {type: event, event: shop.ordered}", "x")
			opts := host.Options{Tools: []tools.Tool{tool("look", func(context.Context, tools.Call) (string, error) { return "seen", nil })}}
			require.NoError(t, r.startWith(waitingAgents, opts).Close())

			publish("shop.paid", "too early")
			c.ask(r, publish)
			publish("shop.paid", "first")
			publish("shop.paid", "second")
			publish("shop.sent", "third")
			ended := r.subscribe("keel.run.default.*.*.run.ended")
			require.NoError(t, r.nc.Flush())
			r.startWith(waitingAgents, opts)
			output := ended().Data.(events.RunEnded).Output
			assert.Regexp(t, c.want, output)
			assert.NotContains(t, output, "too early")
		})
	}
}

func TestWaitForEvent(t *testing.T) {
	r := newRig(t, callsFromPrompt)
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
