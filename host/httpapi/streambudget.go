package httpapi

import (
	"context"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
)

const (
	// streamMemory bounds what a process's streams hold while they wait for their readers.
	streamMemory = 128 << 20
	// readAhead is how much of a log a stream may have read beyond the event that it sends.
	readAhead = 1 << 20
)

// budget is the memory of all streams. It is the process's, however many APIs that has.
var budget = streamBudget{free: semaphore.NewWeighted(streamMemory)}

type streamBudget struct {
	free *semaphore.Weighted
	// waiting counts the streams that wait for memory.
	waiting atomic.Int32
}

// share is what one stream has of the budget. Only its handler changes it.
type share struct {
	bytes atomic.Int64
	// exceeds says that the stream holds an event for which the budget had no room.
	exceeds atomic.Bool
	// loaded says that the bytes are for an event whose data was stored apart.
	loaded bool
}

// cost counts an event twice, since it is held both decoded and encoded.
func cost(size int) int64 { return min(readAhead+2*int64(size), streamMemory) }

// acquire waits until there is memory for an event that is not loaded yet.
func (s *share) acquire(ctx context.Context, size int) error {
	s.release()
	if !budget.free.TryAcquire(cost(size)) {
		budget.waiting.Add(1)
		defer budget.waiting.Add(-1)
		if err := budget.free.Acquire(ctx, cost(size)); err != nil {
			return err
		}
	}
	s.bytes.Store(cost(size))
	s.loaded = true
	return nil
}

// tryAcquire is for an event that is in memory already, so that waiting would save nothing.
func (s *share) tryAcquire(size int) {
	if s.loaded {
		return
	}
	if budget.free.TryAcquire(cost(size)) {
		s.bytes.Store(cost(size))
	} else {
		s.exceeds.Store(true)
	}
}

func (s *share) release() {
	s.loaded = false
	s.exceeds.Store(false)
	budget.free.Release(s.bytes.Swap(0))
}

// overdrawn reports whether the stream holds memory that the budget lacks, or that another waits for.
func (s *share) overdrawn() bool {
	return s.exceeds.Load() || s.bytes.Load() > 0 && budget.waiting.Load() > 0
}
