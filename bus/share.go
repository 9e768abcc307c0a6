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

// The server takes 1,000 messages in a batch.
const (
	largestBatch      = 500
	largestBatchBytes = 4 << 20
)

// Preparer times the server's disk, and returns the fewest messages that are worth a batch.
type Preparer func() (smallest int)

// ShareFlushes has the writes to the inbox, the log and some more streams go in batches.
// That is only for a [Local] server that flushes each write.
func (b *Bus) ShareFlushes(ctx context.Context, prepare Preparer, more ...string) error {
	names := append([]string{promptStream, runStream}, more...)
	smallest := prepare()
	lines := map[string]*line{}
	for _, name := range names {
		nc, err := b.allowBatches(ctx, name)
		if err != nil {
			return fmt.Errorf("set up the stream %s: %w", name, err)
		}
		lines[name] = &line{stream: name, nc: nc, disk: b.local.Disk, smallest: smallest}
	}
	b.local.lines.Store(&lines)
	return nil
}

// SharesFlushes reports whether events that are appended together cost less than apart.
func (b *Bus) SharesFlushes() bool { return b.local != nil && b.local.lines.Load() != nil }

// allowBatches returns a connection for the stream alone, which ends with the server.
func (b *Bus) allowBatches(ctx context.Context, name string) (*nats.Conn, error) {
	stream, err := b.js.Stream(ctx, name)
	if err != nil {
		return nil, err
	}
	if config := stream.CachedInfo().Config; !config.AllowAtomicPublish {
		config.AllowAtomicPublish = true
		if err := b.Store.updateStream(ctx, config); err != nil {
			return nil, err
		}
	}
	return nats.Connect("", nats.InProcessServer(b.local), nats.Token(b.nc.Opts.Token), StayConnected, nats.PingInterval(0))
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
	stream string
	disk   Disk
	// nc also takes the stream's reads. One waits out a flush, and holds up all else on its connection.
	nc       *nats.Conn
	smallest int

	mu      sync.Mutex
	waiting []*write
	busy    bool
}

// lineFor returns nil for a stream whose writes go singly.
func (b *Bus) lineFor(stream string) *line {
	if !b.SharesFlushes() {
		return nil
	}
	return (*b.local.lines.Load())[stream]
}

// store returns once a write is stored and flushed, or has failed.
func (b *Bus) store(stream string, w *write) error {
	if stream == promptStream && b.local != nil {
		b.local.Admit(dataSize(w.msgs))
	}
	l := b.lineFor(stream)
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
	l.commit(l.take())
	l.mu.Lock()
	defer l.mu.Unlock()
	l.busy = len(l.waiting) > 0
	return l.busy
}

// take returns the writes in line that can go together.
func (l *line) take() (writes []*write) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var later []*write
	keys, msgs, bytes := map[string]bool{}, 0, 0
	for _, w := range l.waiting {
		if keys[w.key] || msgs >= largestBatch || bytes >= largestBatchBytes {
			later = append(later, w)
			continue
		}
		writes, keys[w.key], msgs = append(writes, w), true, msgs+len(w.msgs)
		bytes += dataSize(w.msgs)
	}
	l.waiting = later
	return writes
}

func dataSize(msgs []*nats.Msg) (bytes int) {
	for _, msg := range msgs {
		bytes += len(msg.Data)
	}
	return bytes
}

// commit stores writes, in a batch if they are worth one. One stale guard refuses
// a whole batch, which is then tried in halves.
func (l *line) commit(writes []*write) {
	var msgs []*nats.Msg
	for _, w := range writes {
		msgs = append(msgs, w.msgs...)
	}
	// A batch is on the disk twice for a moment, which the account's limit does not count.
	if len(msgs) < l.smallest || l.disk.Spare() < 4*largestBatchBytes {
		storeSingly(writes)
		return
	}
	last, err := l.publishBatch(msgs)
	if _, refused := errors.AsType[*jetstream.APIError](err); refused && len(writes) == 1 {
		storeSingly(writes) // That tells the reason in the writer's own terms.
		return
	} else if refused {
		l.commit(writes[:len(writes)/2])
		l.commit(writes[len(writes)/2:])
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

func storeSingly(writes []*write) {
	for _, w := range writes {
		w.err = w.alone()
		close(w.done)
	}
}
