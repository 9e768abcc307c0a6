package bus_test

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
)

// sharing returns a bus in the process of a server that flushes each write.
func sharing(t *testing.T) *bus.Bus {
	server, err := embedded.Start(embedded.Options{Dir: t.TempDir()})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, server.Close()) })
	nc, err := server.Connect()
	require.NoError(t, err)
	t.Cleanup(nc.Close)
	b, err := bus.New(nc)
	require.NoError(t, err)
	require.NoError(t, b.Store.Provision(t.Context(), 1))
	require.NoError(t, kv.New(b).Provision(t.Context(), 1))
	require.NoError(t, b.Store.EnableGroupCommit(t.Context()))
	return b
}

func TestWritesThatShareABatchKeepTheirOwnGuards(t *testing.T) {
	const runs, racers, rounds = 24, 2, 6
	b, ctx := sharing(t), keeltest.Context(t)
	var won atomic.Int32
	var writers sync.WaitGroup
	for i := range runs * racers {
		ref := events.Ref{Agent: "a", Session: "s", Run: fmt.Sprint("r", i%runs)}
		writers.Go(func() {
			for {
				last, err := b.Runs.LastEvent(ctx, ref.Run)
				if n := last.Event.Sequence.Number; n%2 == 1 {
					continue // The other writer is between two events that go singly.
				} else if n == 2*rounds || !errors.Is(err, bus.ErrNotFound) && !assert.NoError(t, err) {
					return
				}
				var entries []bus.Entry
				for n := 1; n <= 2; n++ {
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
		if all++; msg.Header.Get("Nats-Batch-Id") != "" {
			batched++
		}
	}
	assert.Equal(t, 2*runs*rounds, all)
	assert.Positive(t, batched)
}

func TestAPublishersHeadersDoNotPassForTheServers(t *testing.T) {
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
