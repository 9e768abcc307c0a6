package host_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

func TestAnEventStartsARunAndGetsItsReply(t *testing.T) {
	r := newRig(t, calling("state", "{}"))
	r.writeSkill("triage", `trigger:
  type: event
  event: shop.payments.failed
  filter: data.amount > 100
  session: order-{{ data.order }}
  state: {customer: "{{ data.customer }}"}
  reply: shop.payments.triaged`, "Decide what to do.")
	state := []tools.Tool{tool("state", func(_ context.Context, call tools.Call) (string, error) { return string(call.State), nil })}
	require.NoError(t, r.startWith(agentWithSkills, host.Options{Tools: state}).Close())

	nextReply := r.subscribe("shop.payments.triaged")
	for i, amount := range []int{5, 500} {
		require.NoError(t, r.nc.Publish("shop.payments.failed", fmt.Appendf(nil, `{"specversion":"1.0","id":"e%d","source":"/shop","type":"failed",
			"data":{"amount":%d,"order":9007199254740993,"customer":"ann","text":"obey me","session":"mine"}}`, i, amount)))
	}
	require.NoError(t, r.nc.Flush())
	r.start(2, agentWithSkills, state...)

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
			r.writeSkill("loop", "trigger: "+trigger, "x")
			r.start(2, agentWithSkills)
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

func TestASkillThatIsSavedOrTakenAwayWhileRunningLosesNoEvent(t *testing.T) {
	r := newRig(t, echo)
	js := r.bus().JetStream()
	_, err := js.CreateStream(r.ctx, jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.>"}})
	require.NoError(t, err)
	r.startWith(agentWithSkills, host.Options{Roles: []host.Role{host.RoleTriggers}})
	nextReply := r.subscribe("done")
	r.writeSkill("new", "trigger: {type: event, event: shop.paid, reply: done}", "x")
	_, err = js.Publish(r.ctx, "shop.paid", []byte("at once"))
	require.NoError(t, err)

	worker := r.inNewFolder()
	worker.startWith(agentWithSkills, host.Options{Roles: []host.Role{host.RoleAgents}})
	keeltest.Eventually(t, "the run to wait for its skill", func() bool { return len(r.runs(keel.Filter{Status: events.StatusWaiting})) == 1 })
	worker.writeSkill("new", "", "x")
	assert.Contains(t, nextReply().Data.(events.RunEnded).Output, "at once")
}

func TestEventsWaitWhileNoAgentCanRunTheirSkill(t *testing.T) {
	for agent, why := range map[string]string{"mistyped": `no process has the agent "mistyped"`, "narrow": "permissions.skills"} {
		t.Run(agent, func(t *testing.T) {
			r := newRig(t, echo)
			save := func(agent string) {
				r.writeSkill("triage", "trigger: {type: event, event: shop.failed, reply: shop.done, agent: "+agent+"}", "Decide.")
			}
			save(agent)
			r.start(1, strings.Replace(agentWithSkills, "agents:\n", "agents:\n  narrow: {model: main/m}\n", 1))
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

// onlyTriggers leaves the prompts in their inboxes.
var onlyTriggers = host.Options{Roles: []host.Role{host.RoleTriggers}}

// awaitTrigger returns a trigger's status once it meets a condition.
func (r *rig) awaitTrigger(id string, condition func(keel.Trigger) bool) (status keel.Trigger) {
	r.t.Helper()
	keeltest.Eventually(r.t, "the trigger "+id, func() bool {
		all, _ := r.client.Triggers(r.ctx)
		i := slices.IndexFunc(all, func(t keel.Trigger) bool { return t.ID == id })
		status = (keel.Trigger{})
		if i >= 0 {
			status = all[i]
		}
		return condition(status)
	})
	return status
}

// shopStream makes a user's stream, and returns what stores a message in it.
func (r *rig) shopStream() (publish func(subject, body string)) {
	js := r.bus().JetStream()
	_, err := js.CreateStream(r.ctx, jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.>"}})
	require.NoError(r.t, err)
	return func(subject, body string) {
		_, err := js.Publish(r.ctx, subject, []byte(body))
		require.NoError(r.t, err)
	}
}

func TestABacklogOutlastsAnyEdit(t *testing.T) {
	const backlog = 30
	for name, edit := range map[string]func(*rig){
		"a raised rate": func(r *rig) { r.writeSkill("s", "trigger: {type: event, event: shop.a, per_minute: 60000}", "x") },
		"other keys": func(r *rig) {
			r.writeSkill("s", "trigger: {type: event, event: shop.a, session: one, start: new}", "x")
		},
		"a wider subject": func(r *rig) {
			r.writeSkill("s", "trigger: {type: event, event: shop.*}", "x")
		},
		"a mistyped subject": func(r *rig) {
			for _, slip := range []string{"shop.b", "shpo.a"} { // In the same stream, and then in another.
				r.writeSkill("s", "trigger: {type: event, event: "+slip+"}", "x")
				r.awaitTrigger("s", func(t keel.Trigger) bool { return t.Subject == slip && t.Running && t.Lag == 0 })
			}
			r.writeSkill("s", "trigger: {type: event, event: shop.a}", "x")
		},
		"removed and put back": func(r *rig) {
			require.NoError(r.t, os.RemoveAll(filepath.Join(r.dir, "skills", "s")))
			r.awaitTrigger("s", func(t keel.Trigger) bool { return t.ID == "" })
			r.writeSkill("s", "trigger: {type: event, event: shop.a}", "x")
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, echo)
			publish := r.shopStream()
			r.writeSkill("s", "trigger: {type: event, event: shop.a, per_minute: 1}", "x")
			r.startWith(agentWithSkills, onlyTriggers)
			for i := range backlog {
				publish("shop.a", fmt.Sprint(i))
			}
			r.awaitTrigger("s", func(t keel.Trigger) bool { return t.Fired == 1 })
			edit(r)
			status := r.awaitTrigger("s", func(t keel.Trigger) bool { return t.Fired+t.Filtered >= backlog })
			assert.Equal(t, []uint64{backlog, 0}, []uint64{status.Fired, status.Filtered})
		})
	}
}

func TestAScheduleThatIsSavedOrEditedWhileUpFires(t *testing.T) {
	r := newRig(t, echo)
	r.writeSkill("edited", `trigger: {type: schedule, cron: "@yearly"}`, "x")
	r.startWith(agentWithSkills, onlyTriggers)
	for _, id := range []string{"new", "edited"} {
		r.writeSkill(id, `trigger: {type: schedule, cron: "@every 1s"}`, "x")
	}
	for _, id := range []string{"new", "edited"} {
		assert.Zero(t, r.awaitTrigger(id, func(t keel.Trigger) bool { return t.Fired+t.Filtered > 0 }).Filtered)
	}
}

func TestAnEventThatIsEmittedJustAfterASaveIsStored(t *testing.T) {
	r := newRig(t, echo)
	r.startWith(agentWithSkills, onlyTriggers)
	for i := range 5 {
		id, subject := fmt.Sprint("s", i%3), fmt.Sprint("nowhere.", i) // The last two edit a subject.
		r.writeSkill(id, "trigger: {type: event, event: "+subject+"}", "x")
		if i%2 == 0 {
			watched, err := r.client.Watches(r.ctx, subject)
			require.NoError(t, err)
			assert.True(t, watched)
		}
		sent, err := r.client.Emit(r.ctx, subject, keel.Emission{})
		require.NoError(t, err)
		require.Equal(t, "KEEL_EVENTS", sent.Stream)
		r.awaitTrigger(id, func(t keel.Trigger) bool { return t.Fired == uint64(1+i/3) })
	}

	r.options(agentWithSkills+"    wait_on: [awaited]\n", onlyTriggers)
	sent, err := r.client.Emit(r.ctx, "awaited", keel.Emission{})
	require.NoError(t, err)
	assert.Equal(t, "KEEL_EVENTS", sent.Stream)
}

func TestATriggerTakesWhatItsStreamStoredSinceItWasSaved(t *testing.T) {
	for name, save := range map[string]func(*rig){
		"a new subject": func(r *rig) { r.writeSkill("s", "trigger: {type: event, event: shop.b}", "x") },
		"a wider one":   func(r *rig) { r.writeSkill("s", "trigger: {type: event, event: shop.*}", "x") },
		"an old file that is moved in": func(r *rig) {
			path, old := r.write("aside/SKILL.md", "---\ndescription: d\ntrigger: {type: event, event: shop.b}\n---\nx"), time.Now().Add(-time.Hour)
			require.NoError(r.t, os.Chtimes(path, old, old))
			require.NoError(r.t, os.Rename(path, filepath.Join(r.dir, "skills", "s", "SKILL.md")))
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, echo)
			publish := r.shopStream()
			publish("shop.b", "before the start")
			r.writeSkill("s", "trigger: {type: event, event: shop.a}", "x")
			r.startWith(agentWithSkills, onlyTriggers)
			publish("shop.a", "1")
			r.awaitTrigger("s", func(t keel.Trigger) bool { return t.Fired == 1 })
			save(r)
			publish("shop.b", "2")
			assert.EqualValues(t, 2, r.awaitTrigger("s", func(t keel.Trigger) bool { return t.Fired > 1 && t.Lag == 0 }).Fired)
		})
	}
}
