package bus_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestALongScanYieldsWhatAWalkDoes(t *testing.T) {
	onEveryServer(t, func(t *testing.T, a archived) {
		ctx := keeltest.Context(t)
		stream, err := a.JetStream().CreateStream(ctx, jetstream.StreamConfig{Name: "S", Subjects: []string{"s.*"}, AllowDirect: true})
		require.NoError(t, err)
		for i := range 1500 {
			msg := &nats.Msg{Subject: fmt.Sprint("s.", i%5/4), Header: nats.Header{"Status": {"404"}}}
			if i%300 == 299 { // Two of these are more than a batch takes.
				msg.Data = []byte(strings.Repeat("x", 700<<10))
			}
			_, err := a.JetStream().PublishMsg(ctx, msg)
			require.NoError(t, err)
		}
		require.NoError(t, stream.DeleteMsg(ctx, 700))

		for _, filter := range []string{">", "s.0"} {
			walked, err := keeltest.Items(a.Streams.Walk(ctx, "S", filter, 3))
			require.NoError(t, err)
			scanned, err := keeltest.Items(a.Streams.Scan(ctx, "S", filter, 3))
			require.NoError(t, err)
			require.Len(t, scanned, len(walked))
			for i, want := range walked {
				want.Data = append([]byte{}, want.Data...) // The JetStream API gives nil for an empty body.
				require.Equal(t, want, scanned[i])
			}
		}
		for msg, err := range a.Streams.Scan(ctx, "S", ">", 0) {
			if err != nil || msg.Seq == 600 {
				break
			}
		}
		consumers, err := a.Streams.Consumers(ctx, "S")
		require.NoError(t, err)
		assert.Empty(t, consumers)
	})
}

func BenchmarkScan(b *testing.B) {
	nc := embeddedConn(b, keeltest.StoreDir(b))
	store, err := bus.New(nc)
	require.NoError(b, err)
	require.NoError(b, store.Store.Provision(b.Context(), 1))
	const length = 10_000
	for i := range length {
		run := fmt.Sprintf("keel.log.r_%024d.", i)
		msg := &nats.Msg{Subject: run + "a.s.step.start", Data: make([]byte, 500), Header: nats.Header{"Content-Type": {"application/cloudevents+json"}}}
		_, err := store.Streams.PublishGuarded(b.Context(), msg, run+">", 0)
		require.NoError(b, err)
	}
	b.ReportAllocs()
	for b.Loop() {
		for _, err := range store.Streams.Scan(b.Context(), bus.RunStream, ">", 0) {
			if err != nil {
				b.Fatal(err)
			}
		}
	}
}
