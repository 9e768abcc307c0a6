package httpapi_test

import (
	"fmt"
	"runtime"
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
	runs := make([]string, count)
	for i := range runs {
		ref, err := r.host.Client().Prompt(r.ctx, "", events.Prompt{Text: "call"})
		require.NoError(b, err)
		runs[i] = ref.Run
	}
	for _, run := range runs {
		keeltest.Await[events.ApprovalRequested](b, r.host.Client().Follow(r.ctx, run))
	}
	memory, consumers := memoryInUse(), r.consumers()
	readers := make([]*reader, 1000)
	for i := range readers {
		readers[i] = r.stream(eventsOf(runs[i%count]))
		readers[i].check = func([]byte) {}
		readers[i].until(events.TypeApprovalRequested)
	}
	b.ReportMetric((memoryInUse()-memory)/1e6, "MB-more")
	b.ReportMetric(float64(r.consumers()-consumers), "consumers-more")
	for _, run := range runs {
		require.NoError(b, r.host.Client().Cancel(r.ctx, run, events.CancelRequested{}))
	}
	for _, s := range readers {
		require.Equal(b, events.StatusCancelled, logOf(s.rest()).Ended().Status)
	}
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
