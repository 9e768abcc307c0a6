package bus

import (
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// What a prompt's run is expected to store.
const (
	// promptCopies covers the inbox, the log, the session's turn, and an answer as long.
	promptCopies = 5
	runOverhead  = 8 << 10
	// leastSpare is for the runs whose answers are longer than that.
	leastSpare = 1 << 20
)

// arrivalWindow is how long bytes that were sent may take to show in the inbox.
const arrivalWindow = 250 * time.Millisecond

// runBacklog estimates the bytes that the runs of accepted prompts have yet to store.
type runBacklog struct {
	mu   sync.Mutex
	open bool
	// stored is for the prompts in the inbox.
	stored int64
	// arriving is the bytes sent in the window that began at since, and in the one before it.
	arriving [2]int64
	since    time.Time
}

// add counts bytes on their way, unless the inbox is closed to them.
func (b *runBacklog) add(bytes int64, now time.Time) (need int64, open bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.advance(now)
	if b.open {
		b.arriving[0] += bytes
	}
	return b.need(), b.open
}

func (b *runBacklog) setStored(inbox jetstream.StreamState, now time.Time) (need int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.advance(now)
	b.stored = int64(inbox.Bytes)*promptCopies + int64(inbox.Msgs)*runOverhead
	return b.need()
}

func (b *runBacklog) setOpen(open bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.open = open
}

func (b *runBacklog) need() int64 {
	return leastSpare + b.stored + (b.arriving[0]+b.arriving[1])*promptCopies
}

func (b *runBacklog) advance(now time.Time) {
	switch age := now.Sub(b.since); {
	case age >= 2*arrivalWindow:
		b.arriving, b.since = [2]int64{}, now
	case age >= arrivalWindow:
		b.arriving, b.since = [2]int64{0, b.arriving[0]}, now
	}
}
