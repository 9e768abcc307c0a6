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
	// drops the server's cached blocks, which it must then read and index again.
	leastGrowth = 64 << 20
	// leastGCPercent is the growth of a large heap. It is a share and not a limit in bytes,
	// so the collector's work for each allocation is bounded however much is live.
	leastGCPercent = 33
	// goHeapMinimum is the heap below which Go does not collect, at a GOGC of 100. It grows with GOGC.
	goHeapMinimum = 4 << 20
	paceInterval  = 100 * time.Millisecond
)

// PaceCollector lets the heap grow between collections by 64 MiB, or by a third if that is more.
// Go's default lets it double, which collects a small heap many times a second and wastes memory
// on a large one. It does nothing if the user has set GOGC or GOMEMLIMIT.
// It changes the whole process for good, so only a main package calls it, and only once.
func PaceCollector() {
	if os.Getenv("GOGC") != "" || os.Getenv("GOMEMLIMIT") != "" {
		return
	}
	go func() {
		var current int
		for range time.Tick(paceInterval) {
			if percent := gcPercent(scannedBytes()); percent != current { // Setting it stops the world.
				debug.SetGCPercent(percent)
				current = percent
			}
		}
	}()
}

func gcPercent(scanned uint64) int {
	return max(int(100*leastGrowth/max(scanned, goHeapMinimum)), leastGCPercent)
}

// scannedBytes returns what GOGC is a percentage of, as of the last collection.
func scannedBytes() (bytes uint64) {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}, {Name: "/gc/scan/globals:bytes"}}
	metrics.Read(samples)
	for _, sample := range samples {
		bytes += sample.Value.Uint64()
	}
	return bytes
}
