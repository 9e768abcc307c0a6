package bus_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestALogIsReadWithNoSearchBetweenItsEvents(t *testing.T) {
	t.Parallel()
	const transitions, each = 3, 20 // Enough for a batch on any disk.
	for name, b := range map[string]*bus.Bus{
		"in batches":   sharing(t),
		"on a cluster": provisioned(t, keeltest.Cluster(t)),
	} {
		t.Run(name, func(t *testing.T) {
			ctx := keeltest.Context(t)
			other := &writer{t: t, bus: b, run: "other"}
			var want []bus.Record
			var last bus.Record
			for range transitions {
				var entries []bus.Entry
				for i := range each {
					// Together they are more than is held on the way back.
					e := following(last, "r", events.LLMResponse{Text: strings.Repeat("x", 30<<10)})
					e.Sequence.Number += i
					entry, err := b.Runs.Prepare(ctx, e)
					require.NoError(t, err)
					entries = append(entries, entry)
				}
				stored, err := b.Runs.AppendAll(ctx, entries, last.Seq)
				require.NoError(t, err)
				want, last = append(want, stored...), stored[each-1]
				other.append(events.StepEnd{})
			}

			nc := b.JetStream().Conn()
			reads := make(chan *nats.Msg, 1000)
			_, err := nc.ChanSubscribe("$JS.API.>", reads)
			require.NoError(t, err)
			for _, from := range []int{0, 1, each, each + 1, len(want)} {
				var after bus.Record
				if from > 0 {
					after = want[from-1]
				}
				got := []bus.Record{}
				for rec, err := range b.Runs.Log(ctx, "r", after) {
					require.NoError(t, err)
					got = append(got, rec)
				}
				require.True(t, assert.ObjectsAreEqual(want[from:], got), "from %d", from)
			}
			require.NoError(t, nc.Flush())
			var searches []string
			for range len(reads) {
				if read := string((<-reads).Data); strings.Contains(read, "next_by_subj") {
					searches = append(searches, read)
				}
			}
			assert.Len(t, searches, 1, "only the first event is searched for")
		})
	}
}

func TestAGapInALogIsShown(t *testing.T) {
	t.Parallel()
	w := &writer{t: t, bus: provisioned(t, keeltest.Server(t)), run: "r"}
	w.append(events.RunStarted{}, events.StepStart{}, events.StepEnd{})
	stream, err := w.bus.JetStream().Stream(t.Context(), "KEEL_RUNS")
	require.NoError(t, err)
	require.NoError(t, stream.DeleteMsg(t.Context(), 2))
	assert.Equal(t, []string{"run.started", "log.damaged", "step.end"}, summaries(t, w.bus.Runs.Replay(t.Context(), "r")))
}

func TestUnknownRuns(t *testing.T) {
	t.Parallel()
	w := &writer{t: t, bus: provisioned(t, keeltest.Server(t)), run: "r"}
	w.append(events.RunStarted{})
	for _, run := range []string{"nope", "", "*", ">", "a b", strings.Repeat("x", 5000)} {
		_, err := w.bus.Runs.Locate(t.Context(), run)
		assert.ErrorIs(t, err, bus.ErrUnknownRun)
	}
	for _, err := range w.bus.Runs.Follow(keeltest.Context(t), "nope") {
		assert.ErrorIs(t, err, bus.ErrUnknownRun)
	}
}

func TestStartsComeNewestFirst(t *testing.T) {
	t.Parallel()
	b := provisioned(t, keeltest.Server(t))
	const runs = 400
	for i := range runs {
		w := &writer{t: t, bus: b, run: fmt.Sprint(i)}
		w.append(events.RunStarted{}, events.StepStart{}, events.StepEnd{}, events.RunEnded{})
	}
	due := runs
	for rec, err := range b.Runs.Starts(t.Context(), "a", "s 1", time.Time{}) {
		require.NoError(t, err)
		due--
		require.Equal(t, fmt.Sprint(due), rec.Event.Run)
	}
	assert.Zero(t, due)
	for _, err := range b.Runs.Starts(t.Context(), "other", "", time.Time{}) {
		assert.Fail(t, "the agent has no runs", err)
	}
}
