package triggers

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
)

func (w *world) info(stream string) *jetstream.StreamInfo {
	s, err := w.js.Stream(w.ctx, stream)
	require.NoError(w, err)
	return s.CachedInfo()
}

func TestStart(t *testing.T) {
	w := setUp(t)
	config := w.shop().CachedInfo().Config
	w.publish("shop.a", "1", "2")
	second := w.info("SHOP").State.LastTime.Format(time.RFC3339Nano)
	w.start(on("new", "shop.a", skills.Trigger{}), on("all", "shop.*", skills.Trigger{Start: "all"}), on("since", "shop.>", skills.Trigger{Start: second}))
	w.publish("shop.a", "3")
	for id, want := range map[string][]string{"new": {"3"}, "all": {"1", "2", "3"}, "since": {"2", "3"}} {
		w.seen(id, uint64(len(want)))
		assert.Equal(t, want, w.data(id))
	}
	assert.Equal(t, config, w.info("SHOP").Config)
	assert.EqualValues(t, 3, w.info("SHOP").State.Msgs)
}

func TestDowntimeOnAStreamThatKeepsOnlyWhatIsWanted(t *testing.T) {
	w := setUp(t)
	w.stream(jetstream.StreamConfig{
		Name: "SHOP", Subjects: []string{"shop.>"}, Retention: jetstream.InterestPolicy,
		ConsumerLimits: jetstream.StreamConsumerLimits{MaxAckPending: 2},
	})
	skill := on("s", "shop.a", skills.Trigger{})
	w.start(skill).Stop()
	w.publish("shop.a", "1", "2", "3")
	w.start(skill)
	w.seen("s", 3)
	keeltest.Eventually(t, "the events to go", func() bool { return w.info("SHOP").State.Msgs == 0 })
}

func TestARefusalNamesTheStreamAndIsRetried(t *testing.T) {
	w := setUp(t)
	w.stream(jetstream.StreamConfig{Name: "JOBS", Subjects: []string{"jobs.>"}, Retention: jetstream.WorkQueuePolicy})
	w.stream(jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.a"}})
	w.start(on("queue", "jobs.a", skills.Trigger{}), on("part", "shop.*", skills.Trigger{}), on("bad", "a b", skills.Trigger{}), on("fine", "a", skills.Trigger{}))
	for id, want := range map[string]string{"queue": "JOBS is a work queue", "part": "partly overlaps the stream SHOP", "bad": "white space"} {
		assert.Contains(t, w.await(id, func(keel.Trigger) bool { return true }).Problem, want)
	}
	assert.Zero(t, w.info("JOBS").State.Consumers)
	w.publish("a", "1")
	w.seen("fine", 1)

	_, err := w.js.UpdateStream(w.ctx, jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.>"}})
	require.NoError(t, err)
	w.await("part", func(t keel.Trigger) bool { return t.Problem == "" })
	w.publish("shop.b", "1")
	w.seen("part", 1)
}

func TestAServiceKeepsItsReplies(t *testing.T) {
	w := setUp(t)
	w.start(on("s", "orders.get", skills.Trigger{}))
	_, err := w.nc.Subscribe("orders.get", func(msg *nats.Msg) {
		w.seen("s", 1) // An ack from the stream would have come by now.
		_ = msg.Respond([]byte("mine"))
	})
	require.NoError(t, err)
	reply, err := w.nc.RequestWithContext(w.ctx, "orders.get", []byte("1"))
	require.NoError(t, err)
	assert.Equal(t, "mine", string(reply.Data))
}

func TestOverlappingSubjectsWithNoStream(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, n keeltest.NATS) {
		t.Parallel()
		w := newWorld(t, n)
		left, right := on("left", "a.*.c", skills.Trigger{}), on("right", "a.b.*", skills.Trigger{})
		p := w.start(left, right)
		w.publish("a.b.c", "1")
		w.publish("a.x.c", "2")
		w.publish("a.b.x", "3")
		w.seen("left", 2)
		w.seen("right", 2)
		p.Set([]skills.Skill{left, on("right", "a.>", skills.Trigger{})}, nil)
		w.publish("a.z", "4")
		w.seen("right", 3)
		assert.Equal(t, []string{"1", "2"}, w.data("left"))
		assert.Equal(t, []string{"1", "3", "4"}, w.data("right"))
	})
}

func TestAnEditKeepsThePositionAndTheLastWins(t *testing.T) {
	w := setUp(t)
	w.shop()
	older := on("s", "shop.a", skills.Trigger{Filter: "data == 1"})
	w.start(older).Stop()
	w.publish("shop.a", "1", "2")
	w.start(on("s", "shop.*", skills.Trigger{Filter: "data == 2"}))
	w.seen("s", 2)
	w.start(on("s", "shop.*", skills.Trigger{Filter: "data == 3"}))
	w.publish("shop.b", "2", "3")
	w.seen("s", 4)
	assert.Equal(t, []string{"2", "3"}, w.data("s"))
}

func TestAStreamThatIsCreatedAgain(t *testing.T) {
	w := setUp(t)
	w.shop()
	w.start(on("s", "shop.a", skills.Trigger{}))
	w.publish("shop.a", "1")
	w.seen("s", 1)
	require.NoError(t, w.js.DeleteStream(w.ctx, "SHOP"))
	w.await("s", func(t keel.Trigger) bool { return strings.Contains(t.Problem, "no longer holds") })
	w.shop()
	w.publish("shop.a", "1", "2")
	w.seen("s", 3)
	assert.Equal(t, []string{"1", "1", "2"}, w.data("s"))
}

func TestRemovalLeavesNothingUnlessAProcessHasIt(t *testing.T) {
	w := setUp(t)
	w.shop()
	shared, down := on("shared", "shop.a", skills.Trigger{}), on("down", "shop.b", skills.Trigger{})
	w.start(down).Stop()
	p := w.start(shared, on("gone", "shop.a", skills.Trigger{}), on("own", "a", skills.Trigger{}))
	w.start(shared)
	p.Set(nil, nil)
	w.await("shared", func(t keel.Trigger) bool { return t.Running })

	now := time.Now().Add(time.Hour)
	require.NoError(t, p.cleanUp(w.ctx, now))
	require.NoError(t, p.cleanUp(w.ctx, now.Add(time.Hour)))
	assert.Equal(t, 2, w.info("SHOP").State.Consumers)
	w.stream(jetstream.StreamConfig{Name: "MINE", Subjects: []string{"a"}})
	require.NoError(t, p.cleanUp(w.ctx, now.Add(keepUnclaimed+time.Hour)))
	assert.Equal(t, 1, w.info("SHOP").State.Consumers)
	w.publish("shop.a", "1")
	w.seen("shared", 1)
}

func TestTrimmingSparesAPausedTrigger(t *testing.T) {
	w := setUp(t)
	p := w.start(on("paused", "a.*", skills.Trigger{}), on("beside", "a.x", skills.Trigger{}), on("apart", "b", skills.Trigger{}))
	w.publish("a.x", "0")
	w.seen("paused", 1)
	require.NoError(t, w.client.PauseTrigger(w.ctx, "paused"))
	for range 3 {
		w.publish("a.x", "1")
		w.publish("b", "2")
	}
	w.seen("beside", 4)
	w.seen("apart", 3)
	require.NoError(t, p.cleanUp(w.ctx, time.Now()))
	assert.EqualValues(t, 7, w.info(bus.EventStream).State.Msgs)
	require.NoError(t, p.cleanUp(w.ctx, time.Now().Add(2*keepEvents)))
	assert.EqualValues(t, 3, w.info(bus.EventStream).State.Msgs)
	p.Stop()
	require.NoError(t, w.client.ResumeTrigger(w.ctx, "paused"))
	w.start(on("paused", "a.*", skills.Trigger{}))
	assert.EqualValues(t, 4, w.seen("paused", 4).Fired)
}

func TestAServerThatRestarts(t *testing.T) {
	t.Parallel()
	options := embedded.Options{Dir: t.TempDir(), Listen: fmt.Sprint("127.0.0.1:", keeltest.FreePort(t)), Sync: time.Minute}
	s, err := embedded.Start(options)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	w := newWorld(t, keeltest.NATS{URL: s.URL(), Replicas: 1})
	w.start(on("s", "a", skills.Trigger{PerMinute: 100}))
	w.publish("a", "1", "2", "3")
	w.await("s", func(t keel.Trigger) bool { return t.Fired > 0 && t.Fired+t.Lag >= 3 })

	require.NoError(t, s.Close())
	s, err = embedded.Start(options)
	require.NoError(t, err)
	w.seen("s", 3)
	w.publish("a", "4")
	w.seen("s", 4)
	assert.Equal(t, []string{"1", "2", "3", "4"}, w.data("s"))
}

func TestAConsumerThatIsDeletedGoesOnFromItsPosition(t *testing.T) {
	w := setUp(t)
	w.shop()
	skill := on("s", "shop.a", skills.Trigger{})
	p := w.start(skill)
	w.publish("shop.a", "1")
	w.seen("s", 1)
	p.Stop()
	require.NoError(t, w.js.DeleteConsumer(w.ctx, "SHOP", kv.TriggerName("s")))
	w.publish("shop.a", "2")
	w.start(skill)
	w.seen("s", 2)
	require.NoError(t, w.js.DeleteConsumer(w.ctx, "SHOP", kv.TriggerName("s")))
	w.publish("shop.a", "3")
	w.seen("s", 3)
	assert.Equal(t, []string{"1", "2", "3"}, w.data("s"))
}

func TestAnEventWhosePromptCanNeverBeStoredHoldsUpNoOther(t *testing.T) {
	w := setUp(t)
	limited := w.info(bus.PromptStream).Config
	limited.MaxMsgSize = 4096
	_, err := w.js.UpdateStream(w.ctx, limited)
	require.NoError(t, err)
	w.start(on("s", "a", skills.Trigger{}))
	w.publish("a", strings.Repeat("x", 8192), "2")
	assert.EqualValues(t, 1, w.seen("s", 2).Errors)
	assert.Equal(t, []string{"2"}, w.data("s"))
}
