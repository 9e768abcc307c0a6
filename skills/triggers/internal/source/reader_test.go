package source_test

import (
	"context"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/skills/triggers/internal/source"
)

// A wait that is stored too late for the reader looks back, at the leader. If the
// reader had passed an event that the leader lacked, both would miss it.
func TestAReaderIsNeverAheadOfTheLeader(t *testing.T) {
	ctx, server := keeltest.Context(t), keeltest.Cluster(t)
	b, err := bus.New(server.Connect(t))
	require.NoError(t, err)
	js := b.JetStream()
	stream, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.>"}, Replicas: server.Replicas})
	require.NoError(t, err)
	src, err := source.Find(ctx, b, "shop.>")
	require.NoError(t, err)
	reader, err := source.Attach(ctx, b, "reader", src.End)
	require.NoError(t, err)
	keeltest.Eventually(t, "the consumer to be on a replica", func() bool {
		consumer, err := stream.Consumer(context.Background(), "reader") // The bus bounds a request that has no deadline.
		if err != nil || consumer.CachedInfo().Cluster.Leader == "" {
			return false
		}
		if consumer.CachedInfo().Cluster.Leader != stream.CachedInfo().Cluster.Leader {
			return true
		}
		_, _ = js.Conn().Request("$JS.API.CONSUMER.LEADER.STEPDOWN.SHOP.reader", nil, time.Second)
		return false
	})

	const bursts, each = 100, 20
	for at := src.End; at.Seq < bursts*each; reader.Ack(at) {
		if at.Seq%each == 0 {
			for range each {
				require.NoError(t, js.Conn().Publish("shop.shipped", make([]byte, 4096)))
			}
		}
		msgs, err := reader.Next(ctx)
		require.NoError(t, err)
		if len(msgs) > 0 {
			at.Seq = msgs[len(msgs)-1].Seq
			last, err := b.Streams.Last(ctx, "SHOP", "shop.>")
			require.NoError(t, err)
			require.GreaterOrEqual(t, last.Seq, at.Seq)
		}
	}
}
