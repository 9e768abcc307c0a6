package bus_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/internal/keeltest"
)

// The deletes favour the newest message, since a trim up to a deleted tail is what a server gets wrong.
func TestATrimRemovesOnlyWhatComesBefore(t *testing.T) {
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		ctx, b := keeltest.Context(t), provisioned(t, server)
		js, err := jetstream.New(server.Connect(t))
		require.NoError(t, err)
		stream, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: bus.EventStream, Subjects: []string{"one", "many.>"}, Replicas: server.Replicas})
		require.NoError(t, err)
		reader, err := stream.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: "reader", FilterSubjects: []string{"one", "many.>"}})
		require.NoError(t, err)

		var live []uint64
		var last uint64
		publish := func(n int) {
			for range n {
				last++
				subject := fmt.Sprint("many.", last)
				if last%5 == 0 {
					subject = "one"
				}
				_, err := js.PublishAsync(subject, nil)
				require.NoError(t, err)
				live = append(live, last)
			}
			<-js.PublishAsyncComplete()
		}
		random := rand.New(rand.NewPCG(1, 2))
		for round := range 60 {
			publish(1 + random.IntN(6))
			before := last + 1 - random.Uint64N(min(last, 4))
			if round%20 == 10 {
				publish(1100) // Enough for a purge with no filter.
			}
			for range min(random.IntN(4), len(live)) {
				require.NoError(t, stream.DeleteMsg(ctx, live[len(live)-1]))
				live = live[:len(live)-1]
			}

			require.NoError(t, b.Streams.Purge(ctx, bus.EventStream, ">", before))
			live = slices.DeleteFunc(live, func(seq uint64) bool { return seq < before })

			info, err := stream.Info(ctx)
			require.NoError(t, err)
			require.EqualValues(t, len(live), info.State.Msgs, "round %d", round)
			require.Equal(t, slices.Min(append(slices.Clone(live), last+1)), info.State.FirstSeq, "round %d", round)
			keeltest.Eventually(t, "the consumer to have all that is left", func() bool {
				info, err := reader.Info(ctx)
				return err == nil && info.NumPending == uint64(len(live))
			})
		}
	})
}

// A purge by subject passes over a record that it cannot read.
func TestATrimTakesACorruptRecordToo(t *testing.T) {
	ctx, dir := t.Context(), keeltest.StoreDir(t)
	open := func() (*bus.Bus, func()) {
		s, err := embedded.Start(embedded.Options{Dir: dir, Sync: time.Hour})
		require.NoError(t, err)
		nc, err := s.Connect()
		require.NoError(t, err)
		b, err := bus.New(nc)
		require.NoError(t, err)
		return b, func() { nc.Close(); require.NoError(t, s.Close()) }
	}
	b, stop := open()
	_, err := b.JetStream().CreateStream(ctx, jetstream.StreamConfig{Name: "log", Subjects: []string{"log.*"}})
	require.NoError(t, err)
	for _, text := range []string{"first", "SPOILT", "third", "kept", "last"} {
		_, err := b.JetStream().Publish(ctx, "log."+strings.ToLower(text), []byte(text))
		require.NoError(t, err)
	}
	stop()
	path := filepath.Join(dir, "jetstream", "$G", "streams", "log", "msgs", "1.blk")
	block, err := os.ReadFile(path)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(path, bytes.Replace(block, []byte("SPOILT"), []byte("spoilt"), 1), 0o600))

	b, stop = open()
	defer stop()
	require.NoError(t, b.Streams.Purge(ctx, "log", ">", 4))

	info, err := b.Streams.Info(ctx, "log")
	require.NoError(t, err)
	require.EqualValues(t, 4, info.State.FirstSeq, "readers turn to the archive only for what lies before it")
	kept, err := b.Streams.At(ctx, "log", 4)
	require.NoError(t, err)
	require.Equal(t, "kept", string(kept.Data))
}
