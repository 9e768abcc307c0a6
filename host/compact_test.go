package host_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// compactNow runs a prompt that only compacts the session "s", and checks that the run verifies.
func (r *rig) compactNow() keeltest.Log {
	log := r.run(keel.Prompt{Session: "s", Text: "tidy up", PromptOptions: events.PromptOptions{Compact: true}})
	require.NoError(r.t, loop.Verify(r.record(log[0].Run)))
	return log
}

func TestAPromptCompactsItsSessionAtOnce(t *testing.T) {
	for strategy, sent := range map[string][]string{"summarize": {"three"}, "handoff": {"three"}, "trim": {"two", "ok", "three"}} {
		t.Run(strategy, func(t *testing.T) {
			r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
				assert.NotContains(t, string(req.Body), "tidy up")
				if isSummary(req) {
					reply.Say("They counted.")
				} else {
					reply.Say("ok")
				}
			})
			r.start(1, smallWindow("memory: {strategy: "+strategy+"}"), counter(1))
			assert.Equal(t, events.StatusCompleted, r.compactNow().Ended().Status, "an empty session has nothing to compact")
			assert.Empty(t, r.model.Requests())

			r.say("s", "one")
			r.say("s", "two")
			log := r.compactNow()
			assert.Equal(t, events.StatusCompleted, log.Ended().Status)
			assert.Len(t, keeltest.All[events.ContextCompacted](log), 1)
			assert.Empty(t, keeltest.All[events.ContextCompacted](r.compactNow()), "nothing is left")

			r.say("s", "three")
			assert.Equal(t, sent, texts(r.lastRequest().Messages))
			if strategy != "trim" {
				assert.Contains(t, r.lastSystem(), "They counted.")
			}
			assert.Equal(t, []string{"one", "ok", "two", "ok"}, texts(r.session("s").Messages)[:4], "nothing is deleted")
		})
	}
}

func TestARequestedCompactionThatIsRefusedHidesNothing(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if isSummary(req) && strings.Contains(string(req.Body), "user: one") {
			reply.Fail(http.StatusBadRequest, "refused")
		} else {
			reply.Say("ok")
		}
	})
	r.start(1, smallWindow(""), counter(1))
	r.say("s", "one")
	r.say("s", "two")
	assert.Equal(t, events.StatusError, r.compactNow().Ended().Status)
	r.say("s", "three")
	assert.Equal(t, []string{"one", "ok", "two", "ok", "three"}, texts(r.lastRequest().Messages))
}
