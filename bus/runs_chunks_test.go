package bus_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func callOf(run int) events.Event {
	return events.Event{Ref: events.RefOf("a", "s", fmt.Sprint(run)), Sequence: events.Sequence{Number: 2}}
}

func TestEachOfManyWritersHasAllItsChunksStoredOnceItIsClosed(t *testing.T) {
	t.Parallel()
	b := provisioned(t, keeltest.Server(t))
	var writers sync.WaitGroup
	for run := range 600 { // More than the rounds in flight can take.
		writers.Go(func() {
			call := callOf(run)
			chunks := b.Runs.Chunks(t.Context(), call)
			var want strings.Builder
			for i := range 3 {
				delta := fmt.Sprint(run, "/", i, " ")
				want.WriteString(delta)
				chunks.Write(events.LLMChunk{Reasoning: "hm", Text: delta})
			}
			chunks.Close()
			got, err := b.Runs.StreamedText(t.Context(), call.Ref, call.Sequence.Number, 1000)
			assert.NoError(t, err)
			assert.Equal(t, want.String(), got)
		})
	}
	writers.Wait()
}

func TestAFailedRoundHoldsUpNoLaterWriter(t *testing.T) {
	t.Parallel()
	b := provisioned(t, keeltest.Server(t))
	require.NoError(t, b.JetStream().DeleteStream(t.Context(), bus.ChunkStream))
	failed := b.Runs.Chunks(t.Context(), callOf(1))
	failed.Write(events.LLMChunk{Text: "lost"})
	failed.Close()

	require.NoError(t, b.Store.Provision(t.Context(), 1))
	next := b.Runs.Chunks(t.Context(), callOf(2))
	next.Write(events.LLMChunk{Text: "kept"})
	next.Close()
	got, err := b.Runs.StreamedText(t.Context(), callOf(2).Ref, 2, 1000)
	require.NoError(t, err)
	assert.Equal(t, "kept", got)
}

func TestACancelledWriterClosesWithoutTheServersAnswer(t *testing.T) {
	t.Parallel()
	b := provisioned(t, keeltest.Server(t))
	require.NoError(t, b.JetStream().DeleteStream(t.Context(), bus.ChunkStream))
	unanswered := make(chan *nats.Msg, 2)
	_, err := b.JetStream().Conn().ChanSubscribe("keel.chunk.>", unanswered)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	chunks := b.Runs.Chunks(ctx, callOf(1))
	chunks.Write(events.LLMChunk{Text: "a"})
	request := keeltest.Receive(t, "the first chunk", unanswered)
	chunks.Write(events.LLMChunk{Text: "b"})
	cancel()
	chunks.Close()

	// Its turn ends only now, and what was pending is never sent.
	require.NoError(t, request.Respond([]byte(`{"stream":"KEEL_CHUNKS","seq":1}`)))
	assert.Never(t, func() bool { return len(unanswered) > 0 }, 100*time.Millisecond, 10*time.Millisecond)
}
