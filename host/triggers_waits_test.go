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
			r.skill("s", "trigger: {type: event, event: shop.ordered}", "x")
			opts := host.Options{Tools: []tools.Tool{tool("look", func(context.Context, tools.Call) (string, error) { return "seen", nil })}}
			require.NoError(t, r.startWith(waitingFamily, opts).Close())

			publish("shop.paid", "too early")
			c.ask(r, publish)
			publish("shop.paid", "first")
			publish("shop.paid", "second")
			publish("shop.sent", "third")
			ended := r.subscribe("keel.run.default.*.*.run.ended")
			require.NoError(t, r.nc.Flush())
			r.startWith(waitingFamily, opts)
			output := ended().Data.(events.RunEnded).Output
			assert.Regexp(t, c.want, output)
			assert.NotContains(t, output, "too early")
		})
	}
}
