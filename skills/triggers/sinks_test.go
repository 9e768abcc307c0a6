package triggers

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
)

func TestAnEventBecomesAPrompt(t *testing.T) {
	w := setUp(t)
	w.shop()
	w.start(on("triage", "shop.*.failed", skills.Trigger{
		Agent: "support", Filter: "data.amount > 100", Session: "order-{{ data.order }}", Reply: "shop.triaged",
		State: []byte(`{"order": "{{ data.order }}", "{{ key }}": [1.50, "n{{ data.amount }}", "{{ data.tags }}"]}`),
	}))
	const order = `{"amount":250,"order":9007199254740993,"tags":["a"],"text":"hi","session":"mine"}`
	w.publish("shop.pay.failed", `{"amount":5}`, `not JSON`, `{"amount":200}`)
	for range 2 {
		sent, err := w.client.Emit(w.ctx, "shop.pay.failed", keel.Emission{ID: "e1", Data: []byte(order)})
		require.NoError(t, err)
		assert.Equal(t, keel.Emitted{ID: "e1", Subject: "shop.pay.failed", Stream: "SHOP"}, sent)
	}

	status := w.seen("triage", 4)
	assert.Equal(t, []uint64{1, 1, 2}, []uint64{status.Fired, status.Filtered, status.Errors})
	assert.Equal(t, "event SHOP:3: session: data.order: no such key: order", status.LastError)
	require.Equal(t, []string{order}, w.data("triage"))
	q := w.inbox("triage")[0]
	assert.Equal(t, []string{"support", "order-9007199254740993"}, []string{q.Ref.Agent, q.Ref.Session})
	assert.Equal(t, `{"order":9007199254740993,"{{ key }}":[1.50,"n250",["a"]]}`, string(q.Prompt.State))
	assert.Equal(t, &events.Cause{
		EventID: "e1", Subject: "shop.pay.failed", Reply: "shop.triaged", Depth: 1,
		Chain: naming.Digest(naming.Digest("/keel/emit", "e1")), Time: w.info("SHOP").State.LastTime,
	}, q.Prompt.Trigger)
}

func TestARepeatedEventRunsOnce(t *testing.T) {
	w := setUp(t)
	w.start(on("s", "a", skills.Trigger{}))
	const form = `{"specversion":"1.0","id":"1","source":"%s","data":%d}`
	w.publish("a", fmt.Sprintf(form, "x", 1), fmt.Sprintf(form, "x", 2), fmt.Sprintf(form, "y", 3), "4", "4")
	w.seen("s", 5)
	assert.Equal(t, []string{"1", "3", "4", "4"}, w.data("s"))
}

func TestKeelsOwnEventsAndTheirDepth(t *testing.T) {
	w := setUp(t)
	w.start(on("audit", "keel.run.support.*.*.run.ended", skills.Trigger{Filter: "data.output != ''"}), on("all", "keel.run.other.>", skills.Trigger{}))
	large := strings.Repeat("x", bus.MaxInline+1)
	for i, e := range []events.Event{
		{Ref: events.Ref{Agent: "other"}, Data: events.RunEnded{Output: "other"}},
		{Ref: events.Ref{Agent: "support"}, Data: events.RunEnded{Output: large}},
		{Ref: events.Ref{Agent: "support"}, Data: events.RunEnded{Output: "last"}, TriggerDepth: events.MaxTriggerDepth},
		{Ref: events.Ref{Agent: "support"}, Data: events.RunEnded{Output: "refused"}, TriggerDepth: events.MaxTriggerDepth + 1},
	} {
		e.Session, e.Run, e.Time = "a b", fmt.Sprint("r", i), time.Now()
		_, err := w.bus.Runs.Append(w.ctx, e, 0)
		require.NoError(t, err)
	}
	w.seen("all", 1)
	assert.Contains(t, w.seen("audit", 3).LastError, "depth of 8")
	prompts := w.inbox("audit")
	require.Len(t, prompts, 2)
	assert.True(t, strings.Contains(prompts[0].Prompt.Text, large))
	assert.Equal(t, "keel.run.support.a=20b.r1.run.ended", prompts[0].Prompt.Trigger.Subject)
	assert.Equal(t, events.MaxTriggerDepth+1, prompts[1].Prompt.Trigger.Depth)
}

func TestOrderAndExactlyOnceThroughKills(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, n keeltest.NATS) {
		t.Parallel()
		w := newWorld(t, n)
		w.shop()
		// The cap keeps a backlog in the hands of each process that is killed.
		skill := on("s", "shop.a", skills.Trigger{Filter: "data % 3 != 0", Session: "{{ data % 4 }}", PerMinute: 9_000})
		alive := w.start(skill)
		var want []string
		for i := range 1500 {
			w.publish("shop.a", fmt.Sprint(i))
			if i%3 != 0 {
				want = append(want, fmt.Sprint(i))
			}
			if i%7 == 0 {
				w.publish("shop.other", "0")
			}
		}
		for range 2 {
			before := w.await("s", func(keel.Trigger) bool { return true })
			next := w.start(skill)
			alive.kill()
			alive = next
			w.await("s", func(t keel.Trigger) bool { return t.Fired >= min(before.Fired+100, 1000) })
		}
		w.start(skill)
		assert.EqualValues(t, 1000, w.seen("s", 1500).Fired)
		assert.Equal(t, want, w.data("s"))
	})
}

func TestTwoReadersAtOnceKeepTheOrder(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, n keeltest.NATS) {
		t.Parallel()
		w := newWorld(t, n)
		w.shop()
		skill := on("s", "shop.a", skills.Trigger{Session: "one"})
		// Each goes on as a frozen process would, whoever has the lease.
		for range 2 {
			p := w.start()
			j := &job{Options: p.options, store: p.store, id: "s", definition: definitions([]skills.Skill{skill}, nil)["s"], log: p.options.Logger}
			_, err := j.prepare(w.ctx)
			require.NoError(t, err)
			p.running.Go(func() { j.lead(p.ctx) })
		}
		var want []string
		for i := range 300 {
			want = append(want, fmt.Sprint(i))
		}
		w.publish("shop.a", want...)
		w.seen("s", 300)
		assert.Equal(t, want, w.data("s"))
	})
}

func TestTheCapDelaysAndOutlastsAProcess(t *testing.T) {
	w := setUp(t)
	skill := on("s", "a", skills.Trigger{PerMinute: 100})
	first := w.start(skill)
	w.publish("a", "1", "2", "3", "4")
	w.await("s", func(t keel.Trigger) bool { return t.Fired > 0 })
	first.Stop()
	w.start(skill)
	w.seen("s", 4)
	prompts := w.inbox("s")
	assert.Greater(t, prompts[3].Time.Sub(prompts[0].Time), 1500*time.Millisecond)
}

func TestTheDefaultCapPassesABurst(t *testing.T) {
	now, passed := time.Now(), 0
	for spent, delay := rateOf(0).spend(time.Time{}, now); delay <= 0; spent, delay = rateOf(0).spend(spent, now) {
		passed++
	}
	assert.Equal(t, 20_000, passed)
}

func TestPauseOutlastsARestart(t *testing.T) {
	w := setUp(t)
	skill := on("s", "a", skills.Trigger{})
	first := w.start(skill)
	require.NoError(t, w.client.PauseTrigger(w.ctx, "s"))
	require.ErrorIs(t, w.client.PauseTrigger(w.ctx, "t"), keel.ErrUnknownTrigger)
	w.publish("a", "1")
	first.Stop()
	w.publish("a", "2")
	w.start(skill)
	w.await("s", func(t keel.Trigger) bool { return t.Paused && t.Running && t.Lag == 2 })
	assert.Empty(t, w.data("s"))
	require.NoError(t, w.client.ResumeTrigger(w.ctx, "s"))
	w.seen("s", 2)
	assert.Equal(t, []string{"1", "2"}, w.data("s"))
}

func TestAScheduleFiresOnce(t *testing.T) {
	w := setUp(t)
	skill := skills.Skill{ID: "s", Trigger: skills.Trigger{
		Type: skills.TriggerSchedule, Cron: "30 9 1 1 *", Timezone: "Asia/Kolkata", Session: "{{ data.time }}",
	}}
	p := w.start(skill)
	next := w.await("s", func(keel.Trigger) bool { return true }).NextTick
	assert.Equal(t, "01-01 04:00", next.Format("01-02 15:04"))
	p.Stop()

	_, err := p.store.UpdateTrigger(w.ctx, "s", func(t *kv.Trigger) error {
		t.NextTick = time.Date(2020, 1, 1, 4, 0, 0, 0, time.UTC) // The downtime has lasted years.
		return nil
	})
	require.NoError(t, err)
	skill.Trigger.Reply = "edited"
	w.start(skill)
	w.start(skill)
	assert.Equal(t, next, w.seen("s", 1).NextTick)
	prompts := w.inbox("s")
	require.Len(t, prompts, 1)
	assert.Equal(t, "2020-01-01T09:30:00+05:30", prompts[0].Ref.Session)
}
