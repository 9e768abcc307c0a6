package bus_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// sharing returns a bus in the process of a server that flushes each write.
func sharing(t *testing.T) *bus.Bus {
	b := openStore(t, t.TempDir()).Bus
	require.NoError(t, b.Store.EnableGroupCommit(t.Context()))
	return b
}

func TestWritesThatShareABatchKeepTheirOwnGuards(t *testing.T) {
	t.Parallel()
	// Any two writes of this length are worth a batch, even on the fastest disk.
	const runs, racers, rounds, length = 24, 2, 4, 7
	b, ctx := sharing(t), keeltest.Context(t)
	var won atomic.Int32
	var writers sync.WaitGroup
	for i := range runs * racers {
		ref := events.Ref{Agent: "a", Session: "s", Run: fmt.Sprint("r", i%runs)}
		writers.Go(func() {
			for {
				last, err := b.Runs.LastEvent(ctx, ref.Run)
				if n := last.Event.Sequence.Number; n%length != 0 {
					continue // The other writer is between two events that go singly.
				} else if n == length*rounds || !errors.Is(err, bus.ErrNotFound) && !assert.NoError(t, err) {
					return
				}
				var entries []bus.Entry
				for n := 1; n <= length; n++ {
					entry, _ := b.Runs.Prepare(ctx, events.Event{Ref: ref, Sequence: events.Sequence{Number: last.Event.Sequence.Number + n}, Data: events.StepEnd{}})
					entries = append(entries, entry)
				}
				stored, err := b.Runs.AppendAll(ctx, entries, last.Seq)
				if errors.Is(err, bus.ErrConflict) || !assert.NoError(t, err) {
					continue
				}
				won.Add(1)
				for rec, err := range b.Runs.Log(ctx, ref.Run, last) {
					assert.NoError(t, err)
					assert.Equal(t, stored[0].Seq, rec.Seq, "a writer is told its own sequence")
					break
				}
			}
		})
	}
	writers.Wait()

	assert.EqualValues(t, runs*rounds, won.Load())
	all, batched := 0, 0
	for msg, err := range b.Streams.Walk(ctx, "KEEL_RUNS", ">", 0) {
		require.NoError(t, err)
		all++
		if msg.Header.Get("Nats-Batch-Id") != "" {
			batched++
		}
	}
	assert.Equal(t, length*runs*rounds, all)
	assert.Positive(t, batched)
}

func TestAPublishersHeadersDoNotPassForTheServers(t *testing.T) {
	t.Parallel()
	b := sharing(t)
	for _, header := range []nats.Header{{"Nats-Subject": {"keel.prompt.other.s"}, "Nats-Sequence": {"99"}, "Nats-Stream": {"X"}}, {"Status": {"404"}}} {
		ack, err := b.JetStream().PublishMsg(t.Context(), &nats.Msg{Subject: "keel.prompt.a.s", Header: header})
		require.NoError(t, err)
		msg, err := b.Streams.Last(t.Context(), "KEEL_PROMPTS", "keel.prompt.a.s")
		require.NoError(t, err)
		assert.Equal(t, "keel.prompt.a.s", msg.Subject)
		assert.Equal(t, ack.Sequence, msg.Seq)
	}
	_, err := b.Streams.Last(t.Context(), "KEEL_PROMPTS", "keel.prompt.a.t")
	assert.ErrorIs(t, err, bus.ErrNotFound)
}

func TestRacingAppendsHaveOneWinner(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		const rounds = 40
		contenders := []events.Data{events.StepStart{}, events.CancelRequested{}, events.ToolResult{Name: "a"}, events.ToolResult{Name: "b"}}
		var buses []*bus.Bus
		for range contenders {
			buses = append(buses, provisioned(t, server))
		}
		var last bus.Record
		for range rounds {
			var racers sync.WaitGroup
			winners := make(chan bus.Record, len(contenders))
			for i, data := range contenders {
				racers.Go(func() {
					if rec, err := buses[i].Runs.Append(t.Context(), following(last, "r", data), last.Seq); err == nil {
						winners <- rec
					} else {
						assert.ErrorIs(t, err, bus.ErrConflict)
					}
				})
			}
			racers.Wait()
			require.Len(t, winners, 1)
			last = <-winners
		}
		assert.Len(t, summaries(t, buses[0].Runs.Replay(t.Context(), "r")), rounds)
	})
}

func TestSubscribersSeeOnlyWhatIsStored(t *testing.T) {
	t.Parallel()
	server := keeltest.Server(t)
	w := &writer{t: t, bus: provisioned(t, server), run: "r"}
	nc := server.Connect(t)
	sub, err := nc.SubscribeSync("keel.run.>")
	require.NoError(t, err)
	require.NoError(t, nc.Flush())

	w.append(events.RunStarted{})
	_, err = w.bus.Runs.Append(t.Context(), following(bus.Record{}, "r", events.CancelRequested{}), 0)
	require.ErrorIs(t, err, bus.ErrConflict)
	w.stream(w.last, "hi")
	w.append(events.ToolResult{Name: "a.b *"}, events.ToolResult{Name: ""})

	for _, want := range []string{"run.started", "llm.chunk", "tool.result.a=2Eb=20=2A", "tool.result._invalid"} {
		msg, err := sub.NextMsg(keeltest.Patience)
		require.NoError(t, err)
		assert.Equal(t, "keel.run.a.s=201.r."+want, msg.Subject)
	}
}

func TestLargeDataIsStoredApartAndPutBack(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		w := &writer{t: t, bus: provisioned(t, server), run: "r"}
		result := events.ToolResult{Name: "big", Output: strings.Repeat("x", 9<<20)}
		w.append(result)

		stored, err := w.bus.Streams.Last(t.Context(), "KEEL_RUNS", "keel.log.r.a.*.tool.result.big")
		require.NoError(t, err)
		assert.Contains(t, string(stored.Data), `"dataref":"nats-object://KEEL_BLOBS/a/`)
		assert.Less(t, len(stored.Data), 1000)
		rec, err := provisioned(t, server).Runs.LastEvent(t.Context(), "r")
		require.NoError(t, err)
		assert.True(t, assert.ObjectsAreEqual(w.last, rec))
	})
}
