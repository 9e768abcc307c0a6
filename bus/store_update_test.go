package bus_test

import (
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/keeltest"
)

func addSubject(subject string) bus.StreamChange {
	return func(config *jetstream.StreamConfig) (bool, error) {
		if slices.Contains(config.Subjects, subject) {
			return false, nil
		}
		config.Subjects = append(config.Subjects, subject)
		return true, nil
	}
}

// workersOn returns buses with a connection each, on a server that has the stream "events".
func workersOn(t *testing.T, server keeltest.NATS) []*bus.Bus {
	workers := []*bus.Bus{provisioned(t, server), provisioned(t, server), provisioned(t, server), provisioned(t, server)}
	_, err := workers[0].JetStream().CreateStream(t.Context(), jetstream.StreamConfig{Name: "events", Subjects: []string{"idle"}})
	require.NoError(t, err)
	return workers
}

func TestASubjectThatSeveralAddAtOnceIsStoredOnce(t *testing.T) {
	ctx, workers := keeltest.Context(t), workersOn(t, keeltest.Server(t))
	js := workers[0].JetStream()
	const subjects = 100
	for i := range subjects {
		subject := fmt.Sprint("added", i)
		var adding sync.WaitGroup
		for _, b := range workers {
			adding.Go(func() { assert.NoError(t, b.Store.UpdateStream(ctx, "events", addSubject(subject))) })
		}
		adding.Wait()
		_, err := js.Publish(ctx, subject, nil)
		require.NoError(t, err)
	}
	last, err := js.Publish(ctx, "idle", nil)
	require.NoError(t, err)
	assert.EqualValues(t, subjects+1, last.Sequence)
}

func TestNoUpdateOfAStreamUndoesAnother(t *testing.T) {
	ctx, workers := keeltest.Context(t), workersOn(t, keeltest.Server(t))
	const each = 10
	var adding sync.WaitGroup
	for i, b := range workers {
		adding.Go(func() {
			for j := range each {
				assert.NoError(t, b.Store.UpdateStream(ctx, "events", addSubject(fmt.Sprintf("added.%d.%d", i, j))))
			}
		})
	}
	adding.Wait()
	info, err := workers[0].Streams.Info(ctx, "events")
	require.NoError(t, err)
	assert.Len(t, info.Config.Subjects, 1+len(workers)*each)
}

func TestAStreamIsUpdatedWhenNoLeaseCanBeStored(t *testing.T) {
	ctx, b := keeltest.Context(t), workersOn(t, keeltest.Server(t))[0]
	leases, err := b.Streams.Info(ctx, bus.LeaseStream)
	require.NoError(t, err)
	leases.Config.MaxMsgSize = 1
	_, err = b.JetStream().UpdateStream(ctx, leases.Config)
	require.NoError(t, err)
	require.NoError(t, b.Store.UpdateStream(ctx, "events", addSubject("refused")))

	require.NoError(t, b.JetStream().DeleteStream(ctx, bus.LeaseStream))
	require.NoError(t, b.Store.UpdateStream(ctx, "events", addSubject("missing")))

	info, err := b.Streams.Info(ctx, "events")
	require.NoError(t, err)
	assert.Equal(t, []string{"idle", "refused", "missing"}, info.Config.Subjects)
}
