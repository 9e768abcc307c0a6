package bus_test

import (
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestALogIsReadWithNoSearchBetweenItsEvents(t *testing.T) {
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
