package bus_test

import (
	"errors"
	"fmt"
	"iter"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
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

func TestASubjectThatSeveralAddAtOnceIsStoredOnce(t *testing.T) {
	ctx, b := keeltest.Context(t), provisioned(t, keeltest.Server(t))
	config := jetstream.StreamConfig{Name: "events", Subjects: []string{"idle"}}
	_, err := b.JetStream().CreateStream(ctx, config)
	require.NoError(t, err)
	const subjects = 100
	for i := range subjects {
		subject := fmt.Sprint("added", i)
		config.Subjects = append(config.Subjects, subject)
		var triggers sync.WaitGroup
		for range 4 {
			triggers.Go(func() { assert.NoError(t, b.Store.UpdateStream(ctx, config)) })
		}
		triggers.Wait()
		_, err := b.JetStream().Publish(ctx, subject, nil)
		require.NoError(t, err)
	}
	last, err := b.JetStream().Publish(ctx, "idle", nil)
	require.NoError(t, err)
	assert.EqualValues(t, subjects+1, last.Sequence)
}
