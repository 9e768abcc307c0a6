package bus_test

import (
	"errors"
	"iter"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func provisioned(t *testing.T, server keeltest.NATS) *bus.Bus {
	b, err := bus.New(server.Connect(t))
	require.NoError(t, err)
	require.NoError(t, b.Store.Provision(keeltest.Context(t), server.Replicas))
	return b
}

func following(last bus.Record, run string, data events.Data) events.Event {
	return events.Event{
		Ref: events.Ref{Agent: "a", Session: "s 1", Run: run}, Time: time.Now().UTC(), Data: data,
		Sequence: events.Sequence{Number: last.Event.Sequence.Number + 1},
	}
}

// writer appends to one run.
type writer struct {
	t    *testing.T
	bus  *bus.Bus
	run  string
	last bus.Record
}

func (w *writer) append(all ...events.Data) {
	for _, data := range all {
		var err error
		w.last, err = w.bus.Runs.Append(w.t.Context(), following(w.last, w.run, data), w.last.Seq)
		require.NoError(w.t, err)
	}
}

func (w *writer) stream(after bus.Record, text string) {
	chunks := w.bus.Runs.Chunks(w.t.Context(), after.Event)
	chunks.Write(events.LLMChunk{Text: text})
	chunks.Close()
}

func summary(e events.Event) string {
	if chunk, ok := e.Data.(events.LLMChunk); ok {
		return chunk.Text
	}
	return string(e.Type())
}

func summaries(t *testing.T, run iter.Seq2[events.Event, error]) []string {
	var all []string
	for e, err := range run {
		require.NoError(t, err)
		all = append(all, summary(e))
	}
	return all
}

func TestNoStreams(t *testing.T) {
	t.Parallel()
	b, err := bus.New(keeltest.Server(t).Connect(t))
	require.NoError(t, err)
	_, submitErr := b.Inbox.Submit(t.Context(), "a", events.Prompt{Text: "hi", ID: "1"})
	_, readErr := b.Runs.Locate(t.Context(), "r")
	assert.True(t, errors.Is(submitErr, bus.ErrNoStreams) && errors.Is(readErr, bus.ErrNoStreams), "%v; %v", submitErr, readErr)
}
