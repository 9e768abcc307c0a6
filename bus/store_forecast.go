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

// arrivalWindow is how long bytes that the server has taken may need to show in the inbox.
const arrivalWindow = 250 * time.Millisecond

// forecast estimates the bytes that the runs of accepted prompts have yet to store.
//
// Only readings of the inbox make it forget what was sent, and it takes two. Time alone would
// not do, since on a busy machine a prompt can be on its way for seconds.
type forecast struct {
	mu   sync.Mutex
	open bool
	// stored is for the prompts in the inbox, and the runs that have outlasted theirs.
	stored int64
	// sending is the bytes whose writes have not returned.
	sending int64
	// arriving is the bytes sent in the window that began at since, and in the one before it.
	arriving [2]int64
	since    time.Time
}

// begin counts bytes that are about to be written. Call [forecast.end] once they are.
func (f *forecast) begin(bytes int64) (need int64, open bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.sending += bytes
	return f.need(), f.open
}

// end goes on counting bytes that were written, unless the inbox is closed to them.
func (f *forecast) end(bytes int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.sending -= bytes
	if f.open {
		f.arriving[0] += bytes
	}
}

// setStored takes in a reading of the inbox.
func (f *forecast) setStored(inbox jetstream.StreamState, longRuns uint64, now time.Time) (need int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if now.Sub(f.since) >= arrivalWindow {
		f.arriving, f.since = [2]int64{0, f.arriving[0]}, now
	}
	f.stored = int64(inbox.Bytes)*promptCopies + int64(inbox.Msgs+longRuns)*runOverhead
	return f.need()
}

func (f *forecast) setOpen(open bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.open = open
}

func (f *forecast) need() int64 {
	return leastSpare + f.stored + (f.sending+f.arriving[0]+f.arriving[1])*promptCopies
}
