package host_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestEventsWaitWhileNoAgentCanRunTheirSkill(t *testing.T) {
	for agent, why := range map[string]string{"mistyped": `no process has the agent "mistyped"`, "narrow": "permissions.skills"} {
		t.Run(agent, func(t *testing.T) {
			r := newRig(t, echo)
			save := func(agent string) {
				r.skill("triage", "trigger: {type: event, event: shop.failed, reply: shop.done, agent: "+agent+"}", "Decide.")
			}
			save(agent)
			r.start(1, strings.Replace(skilledAgent, "agents:\n", "agents:\n  narrow: {model: main/m}\n", 1))
			nextReply := r.subscribe("shop.done")
			require.NoError(t, r.nc.Publish("shop.failed", []byte("{}")))
			keeltest.Eventually(t, "the trigger to say why it waits", func() bool {
				triggers, err := r.client.Triggers(r.ctx)
				return err == nil && strings.Contains(triggers[0].LastError, why)
			})

			save("default")
			assert.Equal(t, events.StatusCompleted, nextReply().Data.(events.RunEnded).Status)
			assert.Len(t, r.runs(keel.Filter{}), 1)
		})
	}
}
