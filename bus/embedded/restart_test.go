package embedded

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
)

// Every erasure restarts the server, and the reads under way include those that check an API key.
func TestReadsOutlastARestart(t *testing.T) {
	ctx := t.Context()
	s, err := Start(Options{Dir: t.TempDir(), Sync: time.Hour})
	require.NoError(t, err)
	defer func() { require.NoError(t, s.Close()) }()
	nc, err := s.Connect(bus.StayConnected, nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}))
	require.NoError(t, err)
	defer nc.Close()
	b, err := bus.New(nc)
	require.NoError(t, err)

	reading, stop := context.WithCancel(ctx)
	var readers sync.WaitGroup
	defer readers.Wait()
	defer stop()
	var reads atomic.Int64
	for stream, direct := range map[string]bool{"direct": true, "leader": false} {
		_, err := b.JetStream().CreateStream(ctx, jetstream.StreamConfig{Name: stream, AllowDirect: direct})
		require.NoError(t, err)
		_, err = b.JetStream().Publish(ctx, stream, nil)
		require.NoError(t, err)
		for range 4 {
			readers.Go(func() {
				for reading.Err() == nil {
					if _, err := b.Streams.Last(ctx, stream, stream); !assert.NoError(t, err, stream) {
						return
					}
					reads.Add(1)
				}
			})
		}
	}
	for range 3 {
		before := reads.Load()
		require.Eventually(t, func() bool { return reads.Load() > before+100 || t.Failed() }, time.Minute, time.Millisecond)
		require.NoError(t, s.whileClosed(func() error { return nil }))
	}
}
