package triggers

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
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
	"github.com/keel-agents/keel/skills/internal/trigger"
)

// batched has a batch that only its max closes while a test lasts.
func batched(subject, key string, most int, t skills.Trigger) skills.Skill {
	t.Batch = &events.Batching{Key: key, Quiet: "1d", Max: most}
	return on("s", subject, t)
}

// batches returns the data of the events in each of the skill's prompts, with spaces between them.
func (w *world) batches() (all []string) {
	for _, q := range w.inbox("s") {
		require.Empty(w, q.Refused)
		_, lines, _ := strings.Cut(q.Prompt.Text, "\n\n")
		var data []string
		for line := range strings.Lines(lines) {
			var shown struct{ Data json.RawMessage }
			require.NoError(w, json.Unmarshal([]byte(line), &shown))
			data = append(data, string(shown.Data))
		}
		all = append(all, strings.Join(data, " "))
	}
	return all
}

// settled waits until the trigger has read all its events, has started so many runs, and has so many events left in batches.
func (w *world) settled(fired uint64, waiting int) keel.Trigger {
	w.Helper()
	return w.await("s", func(t keel.Trigger) bool { return t.Lag == 0 && t.Fired == fired && t.Waiting == waiting })
}

// copies counts the messages that the batches have in their stream.
func (w *world) copies() (n int) {
	for _, err := range w.bus.Streams.Walk(w.ctx, bus.BatchStream, "keel.batch.*.events.*", 0) {
		require.NoError(w, err)
		n++
	}
	return n
}

func TestABatchBecomesOnePrompt(t *testing.T) {
	w := setUp(t)
	w.shop()
	w.start(batched("shop.a", "{{ data.k }}", 3, skills.Trigger{
		Filter: "data.n > 0", Reply: "shop.done", Notify: "ops", Session: "inc-{{ data.k }}", State: []byte(`{"n": "{{ data.n }}"}`),
	}))
	w.publish("shop.a", `{"k":"a","n":1}`, `{"k":"b","n":2}`, `{"k":"a","n":0}`, `{"n":3}`, "{\"k\":\"a\",\n\"n\":4}", `{"k":"a","n":5}`)
	status := w.settled(1, 1)
	assert.Equal(t, []uint64{1, 1}, []uint64{status.Filtered, status.Errors})
	assert.Equal(t, 1, status.Batches)
	assert.WithinDuration(t, time.Now().Add(24*time.Hour), status.NextBatch, time.Hour)
	require.Equal(t, []string{`{"k":"a","n":1} {"k":"a","n":4} {"k":"a","n":5}`}, w.batches())

	q, err := w.bus.Inbox.Authenticate(w.ctx, w.inbox("s")[0])
	require.NoError(t, err)
	cause := q.Prompt.Trigger
	assert.Equal(t, []string{"inc-a", `{"n":5}`, "SHOP:6", "shop.done", "ops"}, []string{q.Ref.Session, string(q.Prompt.State), cause.EventID, cause.Reply, cause.Notify})
	assert.Equal(t, 3, cause.Batch.Events)
	keeltest.Eventually(t, "the batch to be removed", func() bool { return w.copies() == 1 })
}

func TestABatchClosesByTheClock(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, n keeltest.NATS) {
		t.Parallel()
		w := newWorld(t, n)
		w.shop()
		for i, rule := range []events.Batching{{Quiet: "100ms"}, {Quiet: "1d", MaxWait: "100ms"}} {
			p := w.start(on("s", "shop.a", skills.Trigger{Batch: &rule}))
			w.publish("shop.a", fmt.Sprint(i))
			assert.Zero(t, w.settled(uint64(i+1), 0).NextBatch)
			p.Stop()
		}
		assert.Equal(t, []string{"0", "1"}, w.batches())
	})
}

func TestABacklogIsBatchedByItsStoredTimes(t *testing.T) {
	w := setUp(t)
	w.shop()
	for _, body := range []string{"1", "2", "3"} {
		w.publish("shop.a", body)
		time.Sleep(2 * time.Millisecond) // A longer pause changes nothing.
	}
	w.start(on("s", "shop.a", skills.Trigger{Start: "all", Batch: &events.Batching{Quiet: "1ms"}}))
	w.settled(3, 0)
	assert.Equal(t, []string{"1", "2", "3"}, w.batches())
}

func TestABatchHasOneOwnerAndOneSession(t *testing.T) {
	w := setUp(t)
	w.shop()
	w.start(batched("shop.a", "", 2, skills.Trigger{Session: "{{ data[2] }}", Caller: events.Caller{Tenant: "{{ data[0] }}", User: "{{ data[1] }}"}}))
	each := []string{`["t","u","s"]`, `["T","u","s"]`, `["t","U","s"]`, `["t","u","S"]`}
	w.publish("shop.a", append(each, each...)...)
	w.settled(4, 0)
	got := w.batches()
	for i, q := range w.inbox("s") {
		assert.Equal(t, each[i]+" "+each[i], got[i])
		assert.Equal(t, each[i], fmt.Sprintf("[%q,%q,%q]", q.Ref.Tenant, q.Ref.User, q.Ref.Session))
	}
}

func TestARepeatedEventIsInOneBatch(t *testing.T) {
	w := setUp(t)
	w.start(batched("a", "", 3, skills.Trigger{}))
	for _, id := range []int{1, 1, 2, 2, 1, 1, 1, 3, 4} { // The second batch has only repeats.
		w.publish("a", fmt.Sprintf(`{"specversion":"1.0","source":"x","id":"%d","data":%[1]d}`, id))
	}
	w.settled(2, 0)
	assert.Equal(t, []string{"1 2", "3 4"}, w.batches())
}

func TestABatchTooLargeForAPromptIsSplit(t *testing.T) {
	w := setUp(t)
	w.shop()
	w.start(batched("shop.a", "", 100, skills.Trigger{}))
	// A stored prompt takes six bytes for each <.
	a, b, huge := `"`+strings.Repeat("a", 200<<10)+`"`, `"`+strings.Repeat("<", 50<<10)+`"`, `"`+strings.Repeat("h", 510<<10)+`"`
	w.publish("shop.a", a, a, a, b, b, "1", huge, "2")
	w.settled(4, 1)
	assert.True(t, assert.ObjectsAreEqual([]string{a + " " + a, a + " " + b, b + " 1", huge}, w.batches()))
	for _, q := range w.inbox("s") {
		assert.LessOrEqual(t, len(q.Prompt.Text), events.MaxPromptText)
	}
}

func TestTheMostEventsThatFitABatch(t *testing.T) {
	w := setUp(t)
	w.start(batched("a", "", 1_000_000, skills.Trigger{}))
	const fit, sent = (events.MaxPromptText - 4<<10) / 64, 8200
	w.publish("a", strings.Split(strings.Repeat("1", sent), "")...)
	w.settled(1, sent-fit)
	var stored int
	for seq := range w.inbox("s")[0].Prompt.Trigger.Batch.Sequences() {
		stored++
		require.EqualValues(t, stored, seq)
	}
	assert.Equal(t, fit, stored)
}

func TestBatchesKeepEachEventOnceThroughKills(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, n keeltest.NATS) {
		t.Parallel()
		w := newWorld(t, n)
		w.shop()
		// The cap keeps closed batches in the hands of each process that is killed.
		skill := batched("shop.a", "{{ data % 4 }}", 5, skills.Trigger{PerMinute: 1200})
		alive := w.start(skill)
		want := w.publishRounds(15)
		for range 2 {
			before := w.await("s", func(keel.Trigger) bool { return true })
			next := w.start(skill)
			alive.kill()
			alive = next
			w.await("s", func(t keel.Trigger) bool { return t.Fired >= min(before.Fired+10, 60) })
		}
		w.settled(60, 0)
		assert.Equal(t, want, w.batches())
	})
}

// publishRounds fills a batch of 5 for each of 4 keys in each round, and returns those batches.
func (w *world) publishRounds(rounds int) (batches []string) {
	for i := range 20 * rounds {
		w.publish("shop.a", fmt.Sprint(i))
		if i%20 >= 16 {
			batches = append(batches, fmt.Sprint(i-16, i-12, i-8, i-4, i))
		}
	}
	return batches
}

func TestTwoReadersAtOnceMakeTheSameBatches(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, n keeltest.NATS) {
		t.Parallel()
		w := newWorld(t, n)
		w.shop()
		skill := batched("shop.a", "{{ data % 4 }}", 5, skills.Trigger{})
		for range 2 { // Each goes on as a frozen process would, whoever has the lease.
			p := w.start()
			j := &job{Options: p.options, store: p.store, id: "s", definition: definitions([]skills.Skill{skill}, nil)["s"], log: p.options.Logger}
			_, err := j.prepare(w.ctx)
			require.NoError(t, err)
			p.running.Go(func() { j.lead(p.ctx) })
		}
		want := w.publishRounds(8)
		w.settled(32, 0)
		assert.Equal(t, want, w.batches())
	})
}

// rewind puts the trigger's record back, as if a crash had come before it was stored.
func (w *world) rewind(to kv.Trigger) {
	_, err := kv.New(w.bus).UpdateTrigger(w.ctx, "s", func(t *kv.Trigger) error { t.Progress = to.Progress; return nil })
	require.NoError(w, err)
}

func TestEventsThatAreReadAgainAreInOneRun(t *testing.T) {
	with, without := batched("shop.a", "", 4, skills.Trigger{}), on("s", "shop.a", skills.Trigger{})
	for name, c := range map[string]struct {
		before, after skills.Skill
		want          []string
	}{
		"after a crash":        {with, with, []string{"1 2 3 4"}},
		"as the batch is gone": {with, without, []string{"1 2", "3", "4"}},
		"as a batch is added":  {without, batched("shop.a", "", 2, skills.Trigger{}), []string{"1", "2", "3 4"}},
	} {
		t.Run(name, func(t *testing.T) {
			w := setUp(t)
			w.shop()
			p := w.start(c.before)
			start, err := p.store.Trigger(w.ctx, "s")
			require.NoError(t, err)
			w.publish("shop.a", "1", "2")
			w.await("s", func(t keel.Trigger) bool { return int(t.Fired)+t.Waiting == 2 })
			p.Stop()
			w.rewind(start)
			w.start(c.after)
			w.publish("shop.a", "3", "4")
			w.settled(uint64(len(c.want)), 0)
			assert.Equal(t, c.want, w.batches())
		})
	}
}

// frozen returns the sink of a process that has just checked a skill's definition, and goes no further by itself.
func (w *world) frozen(skill skills.Skill) (*job, *firer) {
	p := w.start()
	j := &job{Options: p.options, store: p.store, id: "s", definition: definitions([]skills.Skill{skill}, nil)["s"], log: p.options.Logger}
	_, err := j.prepare(w.ctx)
	require.NoError(w, err)
	compiled, _, err := trigger.Compile(trigger.Spec[skills.TriggerType](skill.Trigger))
	require.NoError(w, err)
	return j, &firer{bus: j.Bus, store: j.store, skill: "s", trigger: compiled, rate: rateOf(0)}
}

// thaw has a frozen process go on with the events that it had read.
func (w *world) thaw(to sink, from kv.Trigger) {
	var held []bus.Msg
	for msg, err := range w.bus.Streams.Walk(w.ctx, "SHOP", "shop.a", from.Position.Seq) {
		require.NoError(w, err)
		held = append(held, msg)
	}
	_, _, err := pass(w.ctx, held, to, &from.Progress, time.Now().Add(-time.Minute))
	require.NoError(w, err)
}

func TestAFrozenProcessRunsNoEventTwiceAsABatchIsAdded(t *testing.T) {
	w := setUp(t)
	w.shop()
	j, old := w.frozen(on("s", "shop.a", skills.Trigger{}))
	checked, err := j.store.Trigger(w.ctx, "s")
	require.NoError(t, err)
	w.publish("shop.a", "1", "2", "3")
	time.Sleep(time.Millisecond) // A coarse clock would give the edit the time of the events.
	w.start(batched("shop.a", "", 2, skills.Trigger{}))
	w.settled(2, 0)
	w.thaw(old, checked)
	assert.Equal(t, []string{"1", "2 3"}, w.batches())
}

func TestAFrozenProcessBatchesNoEventOnceTheBatchIsGone(t *testing.T) {
	w := setUp(t)
	w.shop()
	skill := batched("shop.a", "", 2, skills.Trigger{})
	p := w.start(skill)
	w.publish("shop.a", "1", "2")
	w.settled(1, 0)
	keeltest.Eventually(t, "the batch to be removed", func() bool { return w.copies() == 0 })
	p.Stop()
	j, f := w.frozen(skill)
	old, err := j.openBatches(w.ctx, f)
	require.NoError(t, err)
	old.mayHaveRun = false // It has been at work for a while.
	checked, err := j.store.Trigger(w.ctx, "s")
	require.NoError(t, err)

	w.publish("shop.a", "3")
	w.start(on("s", "shop.a", skills.Trigger{}))
	w.settled(2, 0)
	w.thaw(old, checked)
	assert.ErrorIs(t, old.log.Commit(w.ctx), bus.ErrConflict)
}

func TestWhatACrashLeavesOfABatchDoesNotRunAgain(t *testing.T) {
	w := setUp(t)
	w.shop()
	skill := batched("shop.a", "", 3, skills.Trigger{})
	p := w.start(skill)
	w.publish("shop.a", "1", "2")
	w.settled(0, 2)
	left, err := w.bus.Streams.Last(w.ctx, bus.BatchStream, "keel.batch.*.events.*")
	require.NoError(t, err)
	w.publish("shop.a", "3")
	w.settled(1, 0)
	keeltest.Eventually(t, "the batch to be removed", func() bool { return w.copies() == 0 })
	p.Stop()
	for _, body := range [][]byte{left.Data, []byte("corrupt")} {
		_, err = w.js.Publish(w.ctx, left.Subject, body)
		require.NoError(t, err)
	}
	w.start(skill)
	w.publish("shop.a", "4", "5")
	w.settled(2, 0)
	assert.Equal(t, []string{"1 2 3", "4 5"}, w.batches())
}

func TestBatchesOutlastTheirEventsAndEdits(t *testing.T) {
	w := setUp(t)
	w.stream(jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.>"}, Retention: jetstream.InterestPolicy})
	p := w.start(batched("shop.a", "", 9, skills.Trigger{}))
	for i, edit := range []skills.Skill{
		batched("shop.a", "", 2, skills.Trigger{}),
		on("s", "shop.b", skills.Trigger{Filter: "false", Batch: &events.Batching{Quiet: "1ms"}}),
		on("s", "shop.a", skills.Trigger{}),
		{ID: "s", Trigger: skills.Trigger{Type: skills.TriggerSchedule, Cron: "@every 8760h"}},
	} {
		p.Set([]skills.Skill{batched("shop.a", "", 9, skills.Trigger{})}, nil)
		w.publish("shop.a", "1", "2")
		w.settled(uint64(i), 2)
		keeltest.Eventually(t, "the events to go", func() bool { return w.info("SHOP").State.Msgs == 0 })
		p.Set([]skills.Skill{edit}, nil)
		w.settled(uint64(i+1), 0)
	}
	assert.Equal(t, []string{"1 2", "1 2", "1 2", "1 2"}, w.batches())
}

func TestBatchesWaitForAPauseAnAgentAndTheirSkill(t *testing.T) {
	w := setUp(t)
	w.shop()
	var hasAgent atomic.Bool
	p := w.start()
	p.options.CanRun = func(context.Context, string, string) error {
		if !hasAgent.Load() {
			return errors.New("there is no agent")
		}
		return nil
	}
	skill := batched("shop.a", "{{ data % 2 }}", 2, skills.Trigger{})
	p.Set([]skills.Skill{skill}, nil)
	w.publish("shop.a", "1", "2", "3")
	w.await("s", func(t keel.Trigger) bool { return strings.Contains(t.LastError, "there is no agent") && t.Waiting == 3 })

	require.NoError(t, w.client.PauseTrigger(w.ctx, "s"))
	p.Set(nil, nil)
	require.NoError(t, p.cleanUp(w.ctx, time.Now()))
	hasAgent.Store(true)
	p.Set([]skills.Skill{skill}, nil)
	w.publish("shop.a", "4", "5")
	w.await("s", func(t keel.Trigger) bool { return t.Running && t.Lag == 2 })
	assert.Empty(t, w.batches())
	require.NoError(t, w.client.ResumeTrigger(w.ctx, "s"))
	w.settled(2, 1)
	assert.Equal(t, []string{"1 3", "2 4"}, w.batches())

	p.Set(nil, nil)
	later := time.Now()
	keeltest.Eventually(t, "the trigger to be retired", func() bool {
		later = later.Add(keepUnclaimed + time.Hour)
		require.NoError(t, p.cleanUp(w.ctx, later))
		return w.info(bus.BatchStream).State.Msgs == 0
	})
}

func TestBatchesOutlastTheRemovalOfTheirSkill(t *testing.T) {
	w := setUp(t)
	w.shop()
	skill := batched("shop.a", "", 3, skills.Trigger{})
	p := w.start(skill)
	w.publish("shop.a", "1", "2")
	w.settled(0, 2)
	p.Set(nil, nil)
	keeltest.Eventually(t, "the consumer to be deleted", func() bool {
		require.NoError(t, p.cleanUp(w.ctx, time.Now().Add(time.Hour)))
		return w.info("SHOP").State.Consumers == 0
	})
	require.NoError(t, p.cleanUp(w.ctx, time.Now().Add(24*time.Hour)))
	assert.Contains(t, w.settled(0, 2).Problem, "no process has its skill")

	p.Set([]skills.Skill{skill}, nil)
	w.publish("shop.a", "3")
	assert.Empty(t, w.settled(1, 0).Problem)
	assert.Equal(t, []string{"1 2 3"}, w.batches())
}

func TestABrokenSkillKeepsItsBatchesAndItsBacklog(t *testing.T) {
	w := setUp(t)
	skill := batched("a", "", 3, skills.Trigger{})
	p := w.start(skill)
	w.publish("a", "1")
	w.settled(0, 1)
	p.options.Broken = func(string) error { return errors.New("a typo") }
	p.Set(nil, nil)
	w.await("s", func(t keel.Trigger) bool { return !t.Running && strings.Contains(t.Problem, "a typo") })
	w.publish("a", "2")
	for weeks := range time.Duration(3) {
		require.NoError(t, p.cleanUp(w.ctx, time.Now().Add(2*weeks*keepUnclaimed)))
	}
	w.publish("a", "3")
	p.Set([]skills.Skill{skill}, nil)
	assert.Empty(t, w.settled(1, 0).Problem)
	assert.Equal(t, []string{"1 2 3"}, w.batches())
}

func TestTheCapCountsBatches(t *testing.T) {
	w := setUp(t)
	w.shop()
	w.start(batched("shop.a", "", 2, skills.Trigger{PerMinute: 100}))
	w.publish("shop.a", "1", "2", "3", "4", "5", "6")
	w.settled(3, 0)
	prompts := w.inbox("s")
	assert.Greater(t, prompts[2].Time.Sub(prompts[0].Time), 500*time.Millisecond)
}

func TestABatchIsInTheChainOfItsDeepestEvent(t *testing.T) {
	w := setUp(t)
	w.shop()
	w.start(batched("shop.a", "", 3, skills.Trigger{PerCause: 1}))
	for i, depth := range []int{3, 8, 3, 0 /* The chain is full now. */, 3} {
		chain := map[int]string{3: "loop", 8: "deep"}[depth]
		w.publish("shop.a", fmt.Sprintf(`{"specversion":"1.0","id":"%d","data":%[1]d,"triggerdepth":%d,"triggerchain":%q}`, i, depth, chain))
	}
	status := w.await("s", func(t keel.Trigger) bool { return t.Fired == 1 && t.Errors == 1 })
	assert.Contains(t, status.LastError, "event 4: one cause has led to too many runs")
	require.Equal(t, []string{"0 2 3"}, w.batches())
	cause := w.inbox("s")[0].Prompt.Trigger
	assert.Equal(t, "loop 4", fmt.Sprint(cause.Chain, " ", cause.Depth))
}

func TestAWaitCanLookBackToAnEventInABatch(t *testing.T) {
	w := setUp(t)
	p := w.startWith([]skills.Skill{batched("a", "", 9, skills.Trigger{})}, []string{"b"})
	w.publish("a", "1")
	w.publish("b", "2")
	w.settled(0, 1)
	w.seen("wait_on:b", 1)
	require.NoError(t, p.cleanUp(w.ctx, time.Now().Add(2*keepEvents)))
	_, err := w.bus.Streams.Last(w.ctx, bus.EventStream, "b")
	require.NoError(t, err)
}
