package triggers

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
)

const anyEnd = "keel.run.support.*.*.run.ended"

// logRuns starts some runs, and ends them in the opposite order. It returns the subjects of their ends.
func (w *world) logRuns(prefix string, n int) (ends []string) {
	started := make([]bus.Record, n)
	for i := range started {
		e := events.Event{Ref: events.Ref{Agent: "support", Session: "s", Run: fmt.Sprint(prefix, i)}, Time: time.Now(), Data: events.RunStarted{}}
		e.Sequence.Number = 1
		var err error
		started[i], err = w.bus.Runs.Append(w.ctx, e, 0)
		require.NoError(w, err)
	}
	for _, start := range slices.Backward(started) {
		e := start.Event
		e.Sequence.Number, e.Data = 2, events.RunEnded{Output: e.Run}
		_, err := w.bus.Runs.Append(w.ctx, e, start.Seq)
		require.NoError(w, err)
		ends = append(ends, "keel.run.support.s."+e.Run+".run.ended")
	}
	return ends
}

// sealUntil seals everything, until the log has some number of events left.
func (w *world) sealUntil(left func(uint64) bool) {
	sealer := w.bus.NewSealer()
	keeltest.Eventually(w, "the log to be trimmed", func() bool {
		for range 3 {
			_, err := sealer.Pass(w.ctx, bus.SealPolicy{})
			require.NoError(w, err)
		}
		return left(w.info(bus.RunStream).State.Msgs)
	})
}

func (w *world) sealAll() { w.sealUntil(func(n uint64) bool { return n == 0 }) }

func (w *world) causes(skill string) (subjects []string) {
	for _, q := range w.inbox(skill) {
		subjects = append(subjects, q.Prompt.Trigger.Subject)
	}
	return subjects
}

func TestATriggerMissesNoSealedEvent(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, n keeltest.NATS) {
		t.Parallel()
		w := newWorld(t, n)
		w.logRuns("before", 2)
		w.sealAll()
		audit := on("audit", anyEnd, skills.Trigger{})
		p := w.start(audit)
		want := w.logRuns("live", 2)
		w.seen("audit", 2)

		require.NoError(t, w.client.PauseTrigger(w.ctx, "audit"))
		want = append(want, w.logRuns("paused", 3)...)
		w.sealUntil(func(n uint64) bool { return n >= 3 })
		// Its consumer is deleted under it, as kctl doctor suggests. Until it has events in hand, it would make another at once.
		keeltest.Eventually(t, "the trigger to have the events", func() bool {
			consumer, err := w.js.Consumer(w.ctx, bus.RunStream, kv.TriggerName("audit"))
			return err == nil && consumer.CachedInfo().NumPending == 0 && consumer.CachedInfo().NumAckPending == 3
		})
		require.NoError(t, w.js.DeleteConsumer(w.ctx, bus.RunStream, kv.TriggerName("audit")))
		want = append(want, w.logRuns("deleted", 3)...)
		w.sealAll()
		require.NoError(t, w.client.ResumeTrigger(w.ctx, "audit"))
		w.seen("audit", 8)

		p.Stop()
		require.NoError(t, w.js.DeleteConsumer(w.ctx, bus.RunStream, kv.TriggerName("audit")))
		want = append(want, w.logRuns("away", 4)...)
		w.sealAll()
		want = append(want, w.logRuns("unsealed", 2)...)
		w.start(audit, on("history", anyEnd, skills.Trigger{Start: "2020-01-01"}))
		w.seen("audit", 14)
		assert.Equal(t, want, w.causes("audit"))
		w.seen("history", 16)
	})
}

func TestAVoidEventFiresNoTrigger(t *testing.T) {
	w := setUp(t)
	w.logRuns("r", 1)
	w.sealAll()
	w.start(on("audit", "keel.run.support.>", skills.Trigger{}))
	since := time.Now()
	again, err := events.Event{Ref: events.Ref{Agent: "support", Session: "s", Run: "r0"}, Time: time.Now(), Data: events.RunStarted{}}.MarshalJSON()
	require.NoError(t, err)
	_, err = w.bus.Streams.PublishGuarded(w.ctx, &nats.Msg{Subject: "keel.log.r0.support.s.run.started", Data: again}, "keel.log.r0.>", 0)
	require.NoError(t, err)
	assert.Empty(t, w.wait("waiter", "keel.run.support.>", "", since))
	w.await("audit", func(t keel.Trigger) bool { return t.Lag == 0 })
	w.logRuns("next", 1)
	w.seen("audit", 2)
	assert.NotContains(t, w.causes("audit"), "keel.run.support.s.r0.run.started")
}

func TestAWaitLooksBackIntoTheArchive(t *testing.T) {
	w := setUp(t)
	w.logRuns("early", 1)
	since := time.Now()
	w.logRuns("sealed", 3)
	w.sealAll()
	w.logRuns("late", 1)
	assert.Contains(t, w.wait("a", anyEnd, "", since), "sealed2")
	assert.Contains(t, w.wait("b", anyEnd, `data.output == "late0"`, since), "late0")
	assert.Empty(t, w.wait("c", anyEnd, `data.output == "early0"`, since))
}
