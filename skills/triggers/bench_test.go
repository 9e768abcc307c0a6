package triggers

import (
	"fmt"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/skills"
)

// BenchmarkFilter times a trigger from its start until it has discarded all of a
// stream, on a server that flushes every write.
func BenchmarkFilter(b *testing.B) {
	for name, form := range map[string]string{
		"JSON":       `{"order_id":%d,"customer":"c-1042","amount":42.5,"currency":"EUR","reason":"card_declined"}`,
		"CloudEvent": `{"specversion":"1.0","id":"%d","source":"/shop","type":"payment.failed","data":{"order_id":1,"customer":"c-1042","amount":42.5,"currency":"EUR","reason":"card_declined"}}`,
	} {
		b.Run(name, func(b *testing.B) {
			dir := b.TempDir()
			open := func(sync time.Duration) (*world, *embedded.Server) {
				s, err := embedded.Start(embedded.Options{Dir: dir, Listen: "127.0.0.1:0", Sync: sync})
				require.NoError(b, err)
				return newWorld(b, keeltest.NATS{URL: s.URL(), Replicas: 1}), s
			}
			w, s := open(time.Minute)
			w.shop()
			for i := range b.N {
				_, err := w.js.PublishAsync("shop.a", fmt.Appendf(nil, form, i), jetstream.WithStallWait(keeltest.Patience))
				require.NoError(b, err)
			}
			keeltest.Receive(b, "the events to be stored", w.js.PublishAsyncComplete())
			require.NoError(b, s.Close())

			w, s = open(0)
			p := w.start()
			b.ResetTimer()
			p.Set([]skills.Skill{on("s", "shop.a", skills.Trigger{Start: "all", Filter: "data.amount > 100"})}, nil)
			require.EqualValues(b, b.N, w.seen("s", uint64(b.N)).Filtered)
			b.StopTimer()
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "events/s")
			p.Stop()
			require.NoError(b, s.Close())
		})
	}
}
