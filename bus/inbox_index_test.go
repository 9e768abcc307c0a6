package bus_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestFindingEachRunOfABacklogReadsItOnce(t *testing.T) {
	t.Parallel()
	const backlog = 300
	server, ctx := keeltest.Server(t), keeltest.Context(t)
	sender := provisioned(t, server)
	var runs []string
	for i := range backlog {
		ref, err := sender.Inbox.Submit(ctx, "a", events.Prompt{ID: fmt.Sprint(i), Session: "s", Text: "hi"})
		require.NoError(t, err)
		runs = append(runs, ref.Run)
	}
	for range 2 {
		slices.Reverse(runs)
		nc := server.Connect(t)
		b, err := bus.New(nc)
		require.NoError(t, err)
		for _, run := range runs {
			q, err := b.Inbox.Find(ctx, "a", run)
			require.NoError(t, err)
			require.Equal(t, run, q.Ref.Run)
			_, err = b.Inbox.Find(ctx, "a", run+"-unknown")
			require.ErrorIs(t, err, bus.ErrNotFound)
		}
		assert.Less(t, nc.Stats().OutMsgs, uint64(4*backlog))
	}
}

func TestAQueuedRunIsFoundWhereItIsNow(t *testing.T) {
	t.Parallel()
	b, ctx := provisioned(t, keeltest.Server(t)), keeltest.Context(t)
	run := events.RefOf("a", "s", "1").Run
	_, err := b.Inbox.Find(ctx, "", run)
	require.ErrorIs(t, err, bus.ErrNotFound)

	_, err = b.JetStream().Publish(ctx, "keel.prompt.a", []byte(`{"id":"1","session":"s","text":"hi"}`))
	require.NoError(t, err)
	q, err := b.Inbox.Find(ctx, "", run)
	require.NoError(t, err)
	_, err = b.Inbox.Find(ctx, "other", run)
	assert.ErrorIs(t, err, bus.ErrNotFound)

	require.NoError(t, b.Inbox.Route(ctx, q))
	q, err = b.Inbox.Find(ctx, "a", run)
	require.NoError(t, err)
	assert.False(t, q.NeedsRouting())

	require.NoError(t, b.Inbox.Remove(ctx, q.Seq))
	_, err = b.Inbox.Find(ctx, "a", run)
	assert.ErrorIs(t, err, bus.ErrNotFound)
}

func TestARunIsFoundInAnInboxTooLongForTheIndex(t *testing.T) {
	t.Parallel()
	b, ctx := provisioned(t, keeltest.Server(t)), keeltest.Context(t)
	b.LimitInboxIndex(1000)
	var runs []string
	for i := range 20 {
		ref, err := b.Inbox.Submit(ctx, "a", events.Prompt{ID: fmt.Sprint(i), Session: "s", Text: "hi"})
		require.NoError(t, err)
		runs = append(runs, ref.Run)
	}
	for _, run := range runs {
		q, err := b.Inbox.Find(ctx, "a", run)
		require.NoError(t, err)
		assert.Equal(t, run, q.Ref.Run)
	}
	_, err := b.Inbox.Find(ctx, "a", "unknown")
	assert.ErrorIs(t, err, bus.ErrNotFound)
}
