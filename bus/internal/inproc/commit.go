package inproc

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"maps"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	// BatchIDHeader is on each message that was stored in an atomic batch.
	BatchIDHeader       = "Nats-Batch-Id"
	batchSequenceHeader = "Nats-Batch-Sequence"
	batchCommitHeader   = "Nats-Batch-Commit"

	// MaxBatch is the number of messages at which a batch takes no more writes. The server's limit is 1,000.
	MaxBatch = 500
	// MaxBatchBytes is the size at which it takes no more.
	MaxBatchBytes = 4 << 20
	batchTimeout  = 5 * time.Second
)

// Write is messages that belong together.
type Write struct {
	// Key is the subject of its guard. The server checks all of a batch's guards before it stores
	// anything, so two writes with one key would both pass. They go in separate batches.
	Key  string
	Msgs []*nats.Msg
	// Singly stores the messages without a batch.
	Singly func() error
}

// Size returns the bytes in the messages' bodies.
func (w Write) Size() (bytes int) {
	for _, msg := range w.Msgs {
		bytes += len(msg.Data)
	}
	return bytes
}

// pending is a write in a committer's queue. Closing done publishes last and err.
type pending struct {
	Write
	last uint64
	err  error
	done chan struct{}
}

// Committer does group commit for one stream. A server that flushes every write has none of
// its own, but it flushes an atomic batch as one. So the writes that arrive during a flush
// queue up, and go as the next batch, each with its own guard.
type Committer struct {
	// Conn is for this stream alone, and should take its reads too. A read waits out the
	// stream's flush, and holds up everything else on its connection.
	Conn *nats.Conn

	stream   string
	link     *Link
	minBatch int

	// inFlight is held while a batch is on its way, and flushed is where the last one ended.
	inFlight sync.RWMutex
	flushed  atomic.Uint64

	mu    sync.Mutex
	queue []*pending
	// busy says that a goroutine is committing, and will go on until the queue is empty.
	busy bool
}

// Commit returns once a write is stored and flushed, or has failed. If it went in a batch,
// last is the sequence of its last message, and otherwise 0.
func (c *Committer) Commit(w Write) (last uint64, err error) {
	p := &pending{Write: w, done: make(chan struct{})}
	c.mu.Lock()
	c.queue = append(c.queue, p)
	leader := !c.busy
	c.busy = true
	c.mu.Unlock()
	if leader {
		// The first round is on the caller's goroutine, so that a lone writer pays for no other.
		more := c.commitNext()
		if more {
			go c.commitRest()
		}
	}
	<-p.done
	return p.last, p.err
}

func (c *Committer) commitRest() {
	for more := true; more; {
		more = c.commitNext()
	}
}

// commitNext stores the next group of writes, and reports whether more are queued.
func (c *Committer) commitNext() (more bool) {
	c.commit(c.take())
	c.mu.Lock()
	defer c.mu.Unlock()
	c.busy = len(c.queue) > 0
	return c.busy
}

// take removes from the queue the writes that can go together.
func (c *Committer) take() (writes []*pending) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var later []*pending
	keys, msgs, bytes := map[string]bool{}, 0, 0
	for _, w := range c.queue {
		if keys[w.Key] || msgs >= MaxBatch || bytes >= MaxBatchBytes {
			later = append(later, w)
			continue
		}
		writes = append(writes, w)
		keys[w.Key] = true
		msgs += len(w.Msgs)
		bytes += w.Size()
	}
	c.queue = later
	return writes
}

// commit stores writes, in a batch if they are worth one. One stale guard makes the server
// refuse the whole batch, which is then tried in halves.
func (c *Committer) commit(writes []*pending) {
	var msgs []*nats.Msg
	for _, w := range writes {
		msgs = append(msgs, w.Msgs...)
	}
	// A batch is on the disk twice for a moment, which the account's limit does not count.
	if len(msgs) < c.minBatch || c.link.Disk.Spare() < 4*MaxBatchBytes {
		storeSingly(writes)
		return
	}
	last, err := c.publishBatch(msgs)
	_, refused := errors.AsType[*jetstream.APIError](err)
	switch {
	case refused && len(writes) == 1:
		storeSingly(writes) // That gives the error in the writer's own terms.
	case refused:
		c.commit(writes[:len(writes)/2])
		c.commit(writes[len(writes)/2:])
	default:
		seq := last - uint64(len(msgs))
		for _, w := range writes {
			seq += uint64(len(w.Msgs))
			if err == nil {
				w.last = seq
			}
			w.err = err
			close(w.done)
		}
	}
}

func (c *Committer) publishBatch(msgs []*nats.Msg) (last uint64, err error) {
	c.inFlight.Lock()
	defer c.inFlight.Unlock()
	last, err = c.link.PublishBatch(c.Conn, c.stream, msgs)
	if err == nil {
		c.flushed.Store(last)
	}
	return last, err
}

// Flushed reports whether the message at a sequence is known to be on disk. If it may be in the
// batch that is on its way, it waits for that.
func (c *Committer) Flushed(seq uint64) bool {
	if seq <= c.flushed.Load() {
		return true
	}
	c.inFlight.RLock()
	defer c.inFlight.RUnlock()
	return seq <= c.flushed.Load()
}

func storeSingly(writes []*pending) {
	for _, w := range writes {
		w.err = w.Singly()
		close(w.done)
	}
}

// PublishBatch stores all the messages or none, for which nats.go has no helper.
// It returns the sequence of the last. The others come just before it. A nil Link is for
// a server in another process.
func (l *Link) PublishBatch(nc *nats.Conn, stream string, msgs []*nats.Msg) (last uint64, err error) {
	id := []string{rand.Text()[:12]}
	if l != nil {
		discard := l.Disk.Stage(stream, id[0])
		defer func() {
			if _, refused := errors.AsType[*jetstream.APIError](err); refused {
				discard()
			}
		}()
	}
	var part *nats.Msg
	for i, msg := range msgs {
		if part != nil {
			_ = nc.PublishMsg(part) // The server refuses a batch with a gap.
		}
		part = &nats.Msg{Subject: msg.Subject, Data: msg.Data, Header: nats.Header{BatchIDHeader: id, batchSequenceHeader: {strconv.Itoa(i + 1)}}}
		maps.Copy(part.Header, msg.Header)
	}
	part.Header.Set(batchCommitHeader, "1")
	reply, err := nc.RequestMsg(part, batchTimeout)
	var ack struct {
		Error *jetstream.APIError `json:"error"`
		Seq   uint64              `json:"seq"`
	}
	if err == nil {
		err = json.Unmarshal(reply.Data, &ack)
	}
	if ack.Error != nil {
		return 0, ack.Error
	}
	return ack.Seq, err
}
