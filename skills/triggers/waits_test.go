package triggers

import (
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
)

func (w *world) wait(run, subject, filter string, since time.Time) string {
	match, found, err := AddWait(w.ctx, w.bus, kv.Wait{Run: run, CallID: "c 1", Subject: subject, Filter: filter, Since: since})
	require.NoError(w, err)
	require.Equal(w, match.Output != "", found)
	return match.Output
}

func TestWaits(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, n keeltest.NATS) {
		t.Parallel()
		w := newWorld(t, n)
		w.shop()
		w.publish("shop.a", `{"id":1,"old":true}`)
		since := time.Now()
		require.NoError(t, kv.New(w.bus).RemoveWaits(w.ctx, "none", "c 1"))
		assert.Empty(t, w.wait("before any runner", "shop.a", "data.id == 1", since))
		w.publish("shop.a", `{"id":1}`)
		waitOn := []string{"shop.>", "mail.*"}
		p := w.startWith(nil, waitOn)
		assert.Equal(t, delivery{"before any runner", `{"subject":"shop.a","data":{"id":1}}`}, keeltest.Receive(t, "a delivery", w.delivered))

		w.seen("wait_on:shop.>", 1)
		assert.Equal(t, `{"subject":"shop.a","data":{"id":1}}`, w.wait("late", "shop.*", "", since))

		for _, run := range []string{"down", "down", "cancelled"} {
			assert.Empty(t, w.wait(run, "mail.a", "data.id == 2", since))
		}
		w.publish("mail.b", `{"id":2}`)
		w.publish("mail.a", `unreadable`)
		assert.EqualValues(t, 1, w.seen("wait_on:mail.*", 2).Errors)
		require.NoError(t, kv.New(w.bus).RemoveWaits(w.ctx, "cancelled", ""))
		p.Stop()
		w.publish("mail.a", `{"id":2}`, `{"id":2,"again":true}`)
		w.startWith(nil, waitOn)
		assert.Equal(t, delivery{"down", `{"subject":"mail.a","data":{"id":2}}`}, keeltest.Receive(t, "a delivery", w.delivered))
		w.seen("wait_on:mail.*", 4)
		assert.Empty(t, w.delivered)
	})
}

func TestTrimmingSparesWhatAQueuedRunMayWaitFor(t *testing.T) {
	for name, queue := range map[string]func(*world){
		"a prompt": func(w *world) {
			_, err := w.client.Prompt(w.ctx, "", keel.Prompt{Text: "wait"})
			require.NoError(w, err)
		},
		"a trigger's backlog": func(w *world) { w.publish("shop.a", "1") },
		"a run whose prompt has gone": func(w *world) {
			_, err := w.bus.Inbox.AddLongRun(w.ctx, bus.Queued{Ref: events.RefOf("default", "", "1"), Accepted: time.Now()})
			require.NoError(w, err)
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := setUp(t)
			w.shop()
			p := w.startWith([]skills.Skill{on("s", "shop.a", skills.Trigger{})}, []string{"mail.*"})
			require.NoError(t, w.client.PauseTrigger(w.ctx, "s"))
			w.publish("mail.a", "before")
			w.seen("wait_on:mail.*", 1)
			queue(w)
			w.publish("mail.a", "after")
			w.seen("wait_on:mail.*", 2)

			require.NoError(t, p.cleanUp(w.ctx, time.Now().Add(2*keepEvents)))
			assert.Contains(t, w.wait("late", "mail.a", "", time.Time{}), "after")
			require.NoError(t, p.cleanUp(w.ctx, time.Now().Add(keepAwaitable+time.Minute)))
			assert.Zero(t, w.info(bus.EventStream).State.Msgs)
		})
	}
}

func TestTrimmingSparesWhatAPromptFromABacklogMayWaitFor(t *testing.T) {
	w := setUp(t)
	p := w.startWith(nil, []string{"mail.*"})
	caused := time.Now()
	w.publish("mail.a", "since the cause")
	w.seen("wait_on:mail.*", 1)
	for _, cause := range []*events.Cause{nil, {EventID: "e", Subject: "shop.a", Time: caused}} {
		_, err := w.client.Prompt(w.ctx, "", keel.Prompt{Text: "wait", PromptOptions: events.PromptOptions{Trigger: cause}})
		require.NoError(t, err)
	}
	require.NoError(t, p.cleanUp(w.ctx, time.Now().Add(2*keepEvents)))
	assert.EqualValues(t, 1, w.info(bus.EventStream).State.Msgs)
}

func TestAStreamWithInterestRetentionKeepsWhatAQueuedRunMayWaitFor(t *testing.T) {
	w := setUp(t)
	w.stream(jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.>"}, Retention: jetstream.InterestPolicy})
	p := w.startWith(nil, []string{"shop.>"})
	w.publish("shop.a", "before")
	_, err := w.client.Prompt(w.ctx, "", keel.Prompt{Text: "wait"})
	require.NoError(t, err)
	w.publish("shop.a", "after")
	w.seen("wait_on:shop.>", 2)

	cleanUpUntil := func(now time.Time, left uint64) {
		keeltest.Eventually(t, "the events to go", func() bool {
			require.NoError(t, p.cleanUp(w.ctx, now))
			return w.info("SHOP").State.Msgs == left
		})
	}
	cleanUpUntil(time.Now().Add(time.Hour), 1)
	assert.Contains(t, w.wait("late", "shop.a", "", time.Time{}), "after")
	cleanUpUntil(time.Now().Add(keepAwaitable+time.Minute), 0)

	p.Set(nil, nil)
	require.NoError(t, p.cleanUp(w.ctx, time.Now().Add(time.Hour)))
	assert.Zero(t, w.info("SHOP").State.Consumers)
}
