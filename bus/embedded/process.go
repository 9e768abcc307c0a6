package embedded

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

// flushers is how many streams may be waiting for the disk at once: the inbox, the log and the sessions.
const flushers = 3

// SpareProcs raises GOMAXPROCS, unless the user has set it, for a server that flushes each
// write. Go seldom notices a wait as short as a flush, and leaves that core idle.
// It changes the whole process, so only a main package calls it.
func SpareProcs() {
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + flushers)
	}
}

const (
	// leastGrowth is how much the heap may always grow between two collections. Each one also
	// drops the blocks that the server has read, which it must then read and index again.
	leastGrowth = 64 << 20
	// bufferDiscount is how much less a byte counts if it is in an object with no pointers. The
	// collector does not scan those, and under load most of the heap is the server's blocks.
	bufferDiscount = 8
	// goHeapMinimum is the heap below which Go does not collect, at a GOGC of 100. It grows with GOGC.
	goHeapMinimum = 4 << 20
	paceInterval  = 100 * time.Millisecond
)

// PaceCollector lets the heap grow between collections by what the collector must scan, plus an
// eighth of the rest, and by at least 64 MiB. Go's default lets it double, which collects a small
// heap many times a second and wastes memory on one that is full of buffers. There is no limit
// in bytes, so the collector's work for each allocation is bounded however much is live.
//
// It does nothing if the user has set GOGC or GOMEMLIMIT. It changes the whole process for
// good, so only a main package calls it, and only once.
func PaceCollector() {
	if os.Getenv("GOGC") != "" || os.Getenv("GOMEMLIMIT") != "" {
		return
	}
	go func() {
		paced := readHeap()
		debug.SetGCPercent(paced.gcPercent())
		for range time.Tick(paceInterval) {
			// Only once a collection: garbage counts as scannable too, and would put the next one off for ever.
			if now := readHeap(); now.collections != paced.collections {
				debug.SetGCPercent(now.gcPercent())
				paced = now
			}
		}
	}()
}

// heapStats is what the last collection found. Sizes are in bytes, and include stacks and globals.
type heapStats struct{ collections, live, scannable uint64 }

func readHeap() heapStats {
	samples := []metrics.Sample{
		{Name: "/gc/cycles/total:gc-cycles"}, {Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/heap:bytes"},
		{Name: "/gc/scan/stack:bytes"}, {Name: "/gc/scan/globals:bytes"},
	}
	metrics.Read(samples)
	live, roots := samples[1].Value.Uint64(), samples[3].Value.Uint64()+samples[4].Value.Uint64()
	return heapStats{collections: samples[0].Value.Uint64(), live: live + roots, scannable: min(samples[2].Value.Uint64(), live) + roots}
}

func (h heapStats) gcPercent() int {
	growth := max(h.scannable+(h.live-h.scannable)/bufferDiscount, leastGrowth)
	return int(100 * growth / max(h.live, goHeapMinimum))
}
