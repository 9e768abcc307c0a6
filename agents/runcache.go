package agents

import (
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/cache"
)

const (
	runCacheBytes = 128 << 20
	// emptyRunBytes is the least that a run counts as.
	emptyRunBytes = 32 << 10
)

// runCache holds a worker's copies of runs, by id.
type runCache struct{ *cache.Cache[string, *run] }

func newRunCache(limit int) runCache { return runCache{cache.New[string, *run](limit)} }

// run returns the worker's copy of a run, which may be empty.
func (w *Worker) run(id string) *run {
	if r, ok := w.runs.Get(id); ok {
		return r
	}
	r := &run{id: id, bus: w.bus, watch: w.watch}
	r.changed = w.runs.resizer(r)
	return w.runs.GetOrAdd(id, r, emptyRunBytes)
}

// resizer returns the function that keeps the cache told of a run's size. It needs the run's lock.
func (c runCache) resizer(r *run) func() {
	var measured uint64
	var past *events.View
	var stateBytes, pastBytes int
	return func() {
		current := r.past.Load()
		if current == past && r.last.Seq == measured {
			return
		}
		if current != past {
			past, pastBytes = current, cache.SizeOf(current)
		}
		measured, stateBytes = r.last.Seq, cache.SizeOf(&r.state)+cache.SizeOf(&r.own)
		c.Resize(r.id, max(stateBytes+pastBytes, emptyRunBytes))
	}
}
