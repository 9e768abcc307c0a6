package httpapi_test

import (
	"fmt"
	"runtime"
	"sync"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

// BenchmarkAThousandReaders counts the readers' own memory too, since they are in this process.
func BenchmarkAThousandReaders(b *testing.B) {
	for _, runs := range []int{1, 1000} {
		b.Run(fmt.Sprint(runs, " runs"), func(b *testing.B) {
			for b.Loop() {
				readWaitingRuns(b, runs)
			}
		})
	}
}

func readWaitingRuns(b *testing.B, count int) {
	r := newRig(b, host.Options{}, obey)
	r.ctx = b.Context() // A busy machine may need more than a test's patience.
	runs, readers := make([]string, count), make([]*reader, 1000)
	inParallel(count, func(i int) {
		runs[i] = r.prompt("call")
		keeltest.Await[events.ApprovalRequested](b, r.host.Client().Follow(r.ctx, runs[i]))
	})
	memory, consumers := memoryInUse(), r.consumers()
	inParallel(len(readers), func(i int) {
		readers[i] = r.stream(eventsOf(runs[i%count]))
		readers[i].check = func([]byte) {}
		readers[i].until(events.TypeApprovalRequested)
	})
	b.ReportMetric((memoryInUse()-memory)/1e6, "MB-more")
	b.ReportMetric(float64(r.consumers()-consumers), "consumers-more")
	inParallel(count, func(i int) { r.do(200, "POST /v1/runs/"+runs[i]+"/cancel", "") })
	for _, s := range readers {
		require.Equal(b, events.StatusCancelled, logOf(s.rest()).Ended().Status)
	}
}

func inParallel(n int, do func(i int)) {
	const workers = 32
	var all sync.WaitGroup
	for first := range workers {
		all.Go(func() {
			for i := first; i < n; i += workers {
				do(i)
			}
		})
	}
	all.Wait()
}

func memoryInUse() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapInuse + stats.StackInuse)
}

func (r *rig) consumers() int {
	js, err := jetstream.New(r.host.Conn())
	require.NoError(r.t, err)
	account, err := js.AccountInfo(r.ctx)
	require.NoError(r.t, err)
	return account.Consumers
}
