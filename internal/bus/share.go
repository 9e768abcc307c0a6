package bus

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// A lone server that flushes every write has no group commit, but it flushes an
// atomic batch as one. So the writes that wait for a stream go together, each
// with its own guard.

const (
	// The server stages a batch in a store of its own, which costs about as many flushes as this.
	smallestBatch = 8
	// The server takes 1,000 messages.
	largestBatch      = 500
	largestBatchBytes = 4 << 20
)

// ShareFlushes says whether the writes to some streams may go in batches. That
// pays only on a lone server that flushes each write.
func (b *Bus) ShareFlushes(ctx context.Context, share bool, more ...string) error {
	for _, name := range append(more, promptStream, runStream) {
		stream, err := b.js.Stream(ctx, name)
		if err == nil && stream.CachedInfo().Config.AllowAtomicPublish != share {
			config := stream.CachedInfo().Config
			config.AllowAtomicPublish = share
			_, err = b.js.UpdateStream(ctx, config)
		}
		if err != nil {
			return fmt.Errorf("set up the stream %s: %w", name, err)
		}
	}
	return nil
}

// write is messages that belong together, and how to store them without a batch.
type write struct {
	// key is its guard. A batch checks all guards before it stores anything, so it takes only one write for each.
	key   string
	msgs  []*nats.Msg
	alone func() error

	// last is the sequence of its last message, if it went in a batch.
	last uint64
	err  error
	done chan struct{}
}

// line is the writes that wait for one stream.
type line struct {
	bus *Bus

	mu      sync.Mutex
	waiting []*write
	busy    bool
	// crowded says that the last turn was worth a batch. Only whoever serves the line uses it.
	crowded bool
}

// lineFor returns nil for a stream whose writes go singly.
func (b *Bus) lineFor(ctx context.Context, name string) *line {
	if !b.embedded {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	l, known := b.lines[name]
	if known {
		return l
	}
	stream, err := b.js.Stream(ctx, name)
	if err != nil {
		return nil
	}
	if stream.CachedInfo().Config.AllowAtomicPublish {
		l = &line{bus: b}
	}
	b.lines[name] = l
	return l
}

// store returns once a write is stored and flushed, or has failed.
func (b *Bus) store(ctx context.Context, stream string, w *write) error {
	l := b.lineFor(ctx, stream)
	if l == nil {
		return w.alone()
	}
	w.done = make(chan struct{})
	l.mu.Lock()
	l.waiting = append(l.waiting, w)
	first := !l.busy
	l.busy = true
	l.mu.Unlock()
	// Whoever finds the line idle serves it once, so a lone run pays nothing for it.
	if first && l.serve() {
		go func() {
			for more := true; more; {
				more = l.serve()
			}
		}()
	}
	<-w.done
	return w.err
}

// serve stores the next writes, and reports whether the line must be served again.
func (l *line) serve() bool {
	writes := l.take(nil)
	if l.crowded || worthABatch(writes) {
		// Opening a batch takes most of its flushes. The writers of the last one are
		// back by then, and need not wait out another.
		batch := l.bus.openBatch(writes[0].msgs[0])
		writes = l.take(writes)
		l.commit(batch, writes)
	} else {
		l.storeApart(writes)
	}
	l.crowded = worthABatch(writes)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.busy = len(l.waiting) > 0
	return l.busy
}

func messagesOf(writes []*write) (msgs []*nats.Msg) {
	for _, w := range writes {
		msgs = append(msgs, w.msgs...)
	}
	return msgs
}

func worthABatch(writes []*write) bool {
	return len(writes) > 1 && len(messagesOf(writes)) >= smallestBatch
}

// take adds to some writes those in line that can go with them.
func (l *line) take(taken []*write) (writes []*write) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var later []*write
	keys, msgs, bytes := map[string]bool{}, 0, 0
	for _, w := range append(taken, l.waiting...) {
		if keys[w.key] || msgs >= largestBatch || bytes >= largestBatchBytes {
			later = append(later, w)
			continue
		}
		writes, keys[w.key], msgs = append(writes, w), true, msgs+len(w.msgs)
		for _, msg := range w.msgs {
			bytes += len(msg.Data)
		}
	}
	l.waiting = later
	return writes
}

// commit stores writes in a batch that was opened with the first. One stale guard
// refuses a whole batch, which is then tried in halves.
func (l *line) commit(b batch, writes []*write) {
	msgs := messagesOf(writes)
	last, err := b.commit(msgs)
	if _, refused := errors.AsType[*jetstream.APIError](err); refused {
		l.storeApart(writes[:len(writes)/2])
		l.storeApart(writes[len(writes)/2:])
		return
	}
	last -= uint64(len(msgs))
	for _, w := range writes {
		if last += uint64(len(w.msgs)); err == nil {
			w.last = last
		}
		w.err = err
		close(w.done)
	}
}

// storeApart stores some writes, and no others with them.
func (l *line) storeApart(writes []*write) {
	if worthABatch(writes) {
		l.commit(l.bus.openBatch(writes[0].msgs[0]), writes)
		return
	}
	for _, w := range writes {
		w.err = w.alone()
		close(w.done)
	}
}
