package triggers

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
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

// BenchmarkBatch times a trigger from its start until all of a stream's events, over 1,000 keys, are in
// prompts, on a server that flushes every write. Each key's events make one batch. heap-MB is the live
// heap, less the server's, while each batch lacks only its last event. Run it with -memprofilerate 16384.
func BenchmarkBatch(b *testing.B) {
	const keys, form = 1000, `{"service":"svc-%d","alert":"HighLatency","severity":"critical","value":%d}`
	if b.N < 2*keys {
		return
	}
	perKey := b.N / keys
	dir := b.TempDir()
	open := func(sync time.Duration) (*world, *embedded.Server) {
		s, err := embedded.Start(embedded.Options{Dir: dir, Listen: "127.0.0.1:0", Sync: sync})
		require.NoError(b, err)
		return newWorld(b, keeltest.NATS{URL: s.URL(), Replicas: 1}), s
	}
	publish := func(w *world, from, to int) {
		for i := from; i < to; i++ {
			_, err := w.js.PublishAsync("shop.a", fmt.Appendf(nil, form, i%keys, i), jetstream.WithStallWait(keeltest.Patience))
			require.NoError(b, err)
		}
		keeltest.Receive(b, "the events to be stored", w.js.PublishAsyncComplete())
	}
	w, s := open(time.Minute)
	w.shop()
	early := keys * (perKey - 1)
	publish(w, 0, early)
	require.NoError(b, s.Close())

	w, s = open(0)
	w.ctx = b.Context() // On a busy machine it outlasts a test's patience, so each wait below is for one step.
	skill := []skills.Skill{batched("shop.a", "{{ data.service }}", perKey, skills.Trigger{Start: "all"})}
	p := w.start()
	b.ResetTimer()
	p.Set(skill, nil)
	for step := keys; step < early; step += 10 * keys {
		w.await("s", func(t keel.Trigger) bool { return t.Waiting >= step })
	}
	w.settled(0, early)
	b.StopTimer()
	held := heapOutsideServer()
	b.StartTimer()
	publish(w, early, keys*perKey)
	for step := uint64(0); step < keys; step += keys / 10 {
		w.await("s", func(t keel.Trigger) bool { return t.Fired > step })
	}
	w.settled(keys, 0)
	b.StopTimer()

	b.ReportMetric(float64(keys*perKey)/b.Elapsed().Seconds(), "events/s")
	b.ReportMetric(float64(held)/1e6, "heap-MB")
	for _, q := range w.inbox("s") {
		require.Equal(b, perKey, q.Prompt.Trigger.Batch.Events)
	}
	p.Stop()
	require.NoError(b, s.Close())
}

// heapOutsideServer estimates, from the heap's profile, the live bytes that the server in this process
// did not allocate. The server's own are mostly the blocks that it has written in the last seconds.
func heapOutsideServer() (bytes int64) {
	runtime.GC()
	runtime.GC() // The profile is up to two collections old.
	n, _ := runtime.MemProfile(nil, false)
	records := make([]runtime.MemProfileRecord, 2*n)
	n, _ = runtime.MemProfile(records, false)
	for _, r := range records[:n] {
		inServer := slices.ContainsFunc(r.Stack(), func(pc uintptr) bool {
			return strings.Contains(runtime.FuncForPC(pc).Name(), "nats-server")
		})
		if !inServer && r.InUseObjects() > 0 {
			// An object is sampled with a chance that grows with its size.
			size := float64(r.InUseBytes()) / float64(r.InUseObjects())
			bytes += int64(float64(r.InUseBytes()) / -math.Expm1(-size/float64(runtime.MemProfileRate)))
		}
	}
	return bytes
}
