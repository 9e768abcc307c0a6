package bus_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/events"
)

func startTaskBus(t *testing.T, dir string) (b *bus.Bus, stop func()) {
	server, err := embedded.Start(embedded.Options{Dir: dir, Sync: time.Minute})
	require.NoError(t, err)
	nc, err := server.Connect()
	require.NoError(t, err)
	b, err = bus.New(nc)
	require.NoError(t, err)
	require.NoError(t, b.Tasks.Provision(t.Context(), 1))
	return b, func() { nc.Close(); server.Close() }
}

func TestTasksAreKeptBySessionOverARestart(t *testing.T) {
	t.Parallel()
	dir, ref := t.TempDir(), events.Ref{Agent: "coder", Session: "a.b"}
	b, stop := startTaskBus(t, dir)
	ended := bus.Task{ID: "one", Size: 9, Head: []byte{0xff}, Tail: []byte("z"), End: "exit code 0"}
	for _, task := range []bus.Task{{ID: "one"}, {ID: "two"}, ended} {
		require.NoError(t, b.Tasks.Put(t.Context(), ref, task))
	}
	stop()
	b, stop = startTaskBus(t, dir)
	defer stop()

	tasks, err := b.Tasks.List(t.Context(), ref)
	require.NoError(t, err)
	assert.Equal(t, []bus.Task{{ID: "two"}, ended}, tasks)
	_, err = b.Streams.Last(t.Context(), "KEEL_TASKS", "keel.task.coder.a=2Eb.one")
	assert.NoError(t, err)
	_, err = b.Tasks.Get(t.Context(), events.Ref{Agent: "coder", Session: "*"}, "one")
	assert.ErrorIs(t, err, bus.ErrNotFound)
}

func TestOnlyATasksOwnerAnswersForIt(t *testing.T) {
	t.Parallel()
	b, stop := startTaskBus(t, t.TempDir())
	defer stop()
	ref := events.Ref{Agent: "coder", Session: "s"}
	asked := make(chan bus.TaskRequest, 1)
	owning, err := b.Tasks.Own(ref, "one", func(request bus.TaskRequest) { asked <- request })
	require.NoError(t, err)

	require.NoError(t, b.Tasks.Ask(t.Context(), ref, "one", bus.TaskStop))
	assert.Equal(t, bus.TaskStop, <-asked)
	assert.ErrorIs(t, b.Tasks.Ask(t.Context(), ref, "two", bus.TaskPing), bus.ErrNoOwner)
	require.NoError(t, owning.Unsubscribe())
	assert.ErrorIs(t, b.Tasks.Ask(t.Context(), ref, "one", bus.TaskPing), bus.ErrNoOwner)
}
