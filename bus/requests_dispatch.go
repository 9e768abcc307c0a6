package bus

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
)

const (
	// maxHandlers bounds the requests of one kind that a process handles at once.
	maxHandlers = 1024
	// maxAdmitted bounds the bytes of those that run or wait. Each counts as requestOverhead more than its body.
	maxAdmitted     = 64 << 20
	requestOverhead = 4 << 10
)

// dispatcher runs handlers concurrently, except that those with the same key run
// one at a time, in order. A handler that waits for its key holds up no other.
type dispatcher struct {
	admitted, running *semaphore.Weighted

	mu sync.Mutex
	// last holds, for each key, a channel that is closed when its latest handler has returned.
	last map[string]chan struct{}
}

func newDispatcher() *dispatcher {
	return &dispatcher{
		admitted: semaphore.NewWeighted(maxAdmitted), running: semaphore.NewWeighted(maxHandlers), last: map[string]chan struct{}{},
	}
}

// dispatch starts the handler of a request with size bytes. An empty key has no
// order. It blocks only at [maxAdmitted], which leaves later requests in their subscription.
func (d *dispatcher) dispatch(key string, size int, handle func()) {
	weight := min(int64(size)+requestOverhead, maxAdmitted)
	_ = d.admitted.Acquire(context.Background(), weight) // It fails only if its context ends.
	previous, done := d.join(key)
	go func() {
		defer d.admitted.Release(weight)
		defer done()
		if previous != nil {
			<-previous
		}
		_ = d.running.Acquire(context.Background(), 1)
		defer d.running.Release(1)
		handle()
	}()
}

// join returns the handler to wait for, or nil, and the function that lets the next one go.
func (d *dispatcher) join(key string) (previous <-chan struct{}, done func()) {
	if key == "" {
		return nil, func() {}
	}
	own := make(chan struct{})
	d.mu.Lock()
	defer d.mu.Unlock()
	previous, d.last[key] = d.last[key], own
	return previous, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.last[key] == own {
			delete(d.last, key)
		}
		close(own)
	}
}

// wait returns once every handler that was dispatched has returned, or ctx has ended.
func (d *dispatcher) wait(ctx context.Context) {
	if err := d.admitted.Acquire(ctx, maxAdmitted); err == nil {
		d.admitted.Release(maxAdmitted)
	}
}
