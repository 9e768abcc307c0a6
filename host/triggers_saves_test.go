package host_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

// onlyTriggers leaves the prompts in their inboxes.
var onlyTriggers = host.Options{Roles: []host.Role{host.RoleTriggers}}

// trigger returns a trigger's status once it meets a condition.
func (r *rig) trigger(id string, condition func(keel.Trigger) bool) (status keel.Trigger) {
	r.t.Helper()
	keeltest.Eventually(r.t, "the trigger "+id, func() bool {
		all, _ := r.client.Triggers(r.ctx)
		i := slices.IndexFunc(all, func(t keel.Trigger) bool { return t.ID == id })
		if status = (keel.Trigger{}); i >= 0 {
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
		"a raised rate": func(r *rig) { r.skill("s", "trigger: {type: event, event: shop.a, per_minute: 60000}", "x") },
		"other keys":    func(r *rig) { r.skill("s", "trigger: {type: event, event: shop.a, session: one, start: new}", "x") },
		"a wider subject": func(r *rig) {
			r.skill("s", "trigger: {type: event, event: shop.*}", "x")
		},
		"a mistyped subject": func(r *rig) {
			for _, slip := range []string{"shop.b", "shpo.a"} { // In the same stream, and then in another.
				r.skill("s", "trigger: {type: event, event: "+slip+"}", "x")
				r.trigger("s", func(t keel.Trigger) bool { return t.Subject == slip && t.Running && t.Lag == 0 })
			}
			r.skill("s", "trigger: {type: event, event: shop.a}", "x")
		},
		"removed and put back": func(r *rig) {
			require.NoError(r.t, os.RemoveAll(filepath.Join(r.dir, "skills", "s")))
			r.trigger("s", func(t keel.Trigger) bool { return t.ID == "" })
			r.skill("s", "trigger: {type: event, event: shop.a}", "x")
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, echo)
			publish := r.shopStream()
			r.skill("s", "trigger: {type: event, event: shop.a, per_minute: 1}", "x")
			r.startWith(skilledAgent, onlyTriggers)
			for i := range backlog {
				publish("shop.a", fmt.Sprint(i))
			}
			r.trigger("s", func(t keel.Trigger) bool { return t.Fired == 1 })
			edit(r)
			status := r.trigger("s", func(t keel.Trigger) bool { return t.Fired+t.Filtered >= backlog })
			assert.Equal(t, []uint64{backlog, 0}, []uint64{status.Fired, status.Filtered})
		})
	}
}

func TestAScheduleThatIsSavedOrEditedWhileUpFires(t *testing.T) {
	r := newRig(t, echo)
	r.skill("edited", `trigger: {type: schedule, cron: "@yearly"}`, "x")
	r.startWith(skilledAgent, onlyTriggers)
	for _, id := range []string{"new", "edited"} {
		r.skill(id, `trigger: {type: schedule, cron: "@every 1s"}`, "x")
	}
	for _, id := range []string{"new", "edited"} {
		assert.Zero(t, r.trigger(id, func(t keel.Trigger) bool { return t.Fired+t.Filtered > 0 }).Filtered)
	}
}

func TestAnEventThatIsEmittedJustAfterASaveIsStored(t *testing.T) {
	r := newRig(t, echo)
	r.startWith(skilledAgent, onlyTriggers)
	for i := range 5 {
		id, subject := fmt.Sprint("s", i%3), fmt.Sprint("nowhere.", i) // The last two edit a subject.
		r.skill(id, "trigger: {type: event, event: "+subject+"}", "x")
		if i%2 == 0 {
			watched, err := r.client.Watches(r.ctx, subject)
			require.NoError(t, err)
			assert.True(t, watched)
		}
		sent, err := r.client.Emit(r.ctx, subject, keel.Emission{})
		require.NoError(t, err)
		require.Equal(t, "KEEL_EVENTS", sent.Stream)
		r.trigger(id, func(t keel.Trigger) bool { return t.Fired == uint64(1+i/3) })
	}

	r.options(skilledAgent+"    wait_on: [awaited]\n", onlyTriggers)
	sent, err := r.client.Emit(r.ctx, "awaited", keel.Emission{})
	require.NoError(t, err)
	assert.Equal(t, "KEEL_EVENTS", sent.Stream)
}

func TestATriggerTakesWhatItsStreamStoredSinceItWasSaved(t *testing.T) {
	for name, save := range map[string]func(*rig){
		"a new subject": func(r *rig) { r.skill("s", "trigger: {type: event, event: shop.b}", "x") },
		"a wider one":   func(r *rig) { r.skill("s", "trigger: {type: event, event: shop.*}", "x") },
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
			r.skill("s", "trigger: {type: event, event: shop.a}", "x")
			r.startWith(skilledAgent, onlyTriggers)
			publish("shop.a", "1")
			r.trigger("s", func(t keel.Trigger) bool { return t.Fired == 1 })
			save(r)
			publish("shop.b", "2")
			assert.EqualValues(t, 2, r.trigger("s", func(t keel.Trigger) bool { return t.Fired > 1 && t.Lag == 0 }).Fired)
		})
	}
}
