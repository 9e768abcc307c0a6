package bus

import (
	"sync"
	"sync/atomic"

	"github.com/nats-io/nats.go"
)

// The bytes of live events that may wait for one follower, and for all of a bus's.
// A follower that is further behind loses them, and reads on from the store.
const (
	maxQueued      = 2 << 20
	maxQueuedInAll = 32 << 20
	// messageOverhead is about what a message takes in memory beyond its bytes.
	messageOverhead = 1 << 10
)

// feeds shares one subscription among the followers of each filter, so that the
// server sends an event once however many they are. The zero value is ready.
type feeds struct {
	queued atomic.Int64

	mu       sync.Mutex
	byFilter map[string]*feed
}

// feed is a subscription and its followers.
type feed struct {
	nc  *nats.Conn
	sub *nats.Subscription

	mu     sync.Mutex
	queues map[*feedQueue]struct{}
}

// feedQueue is the live events that wait for one follower.
type feedQueue struct {
	feeds *feeds
	feed  *feed
	// ready is signalled when take may have something.
	ready chan struct{}
	// losses is the feed's count at the last call of interrupted.
	losses uint64

	// The feed's lock guards these.
	msgs       []*nats.Msg
	bytes      int64
	overflowed bool
}

// join returns a queue that gets what is published on filter from now on.
func (fs *feeds) join(nc *nats.Conn, filter string) (*feedQueue, error) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	f := fs.byFilter[filter]
	if f == nil {
		f = &feed{nc: nc, queues: map[*feedQueue]struct{}{}}
		sub, err := nc.Subscribe(filter, f.deliver)
		if err != nil {
			return nil, err
		}
		if fs.byFilter == nil {
			fs.byFilter = map[string]*feed{}
		}
		f.sub, fs.byFilter[filter] = sub, f
	}
	q := &feedQueue{feeds: fs, feed: f, ready: make(chan struct{}, 1), losses: f.losses()}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.queues[q] = struct{}{}
	return q, nil
}

// deliver queues an event for each follower. It never waits for one, so a slow follower
// holds up no other.
func (f *feed) deliver(msg *nats.Msg) {
	size := sizeInMemory(msg)
	f.mu.Lock()
	defer f.mu.Unlock()
	for q := range f.queues {
		if q.overflowed {
			continue
		}
		q.msgs = append(q.msgs, msg)
		q.count(size)
		if q.bytes > maxQueued || q.feeds.queued.Load() > maxQueuedInAll {
			q.clear()
			q.overflowed = true
		}
		q.signal()
	}
}

func sizeInMemory(msg *nats.Msg) int64 { return int64(len(msg.Data)) + messageOverhead }

// losses counts the known causes of an event that never reached the feed.
func (f *feed) losses() uint64 {
	dropped, _ := f.sub.Dropped() // It fails only if the connection is gone, and then so does any read.
	return f.nc.Stats().Reconnects + uint64(dropped)
}

// interrupted reports whether the feed may have lost an event since the last call.
func (q *feedQueue) interrupted() bool {
	before := q.losses
	q.losses = q.feed.losses()
	return q.losses != before
}

// take returns the oldest event, if any, or reports that those which waited were dropped.
func (q *feedQueue) take() (msg *nats.Msg, overflowed bool) {
	q.feed.mu.Lock()
	defer q.feed.mu.Unlock()
	overflowed, q.overflowed = q.overflowed, false
	if len(q.msgs) == 0 {
		return nil, overflowed
	}
	msg, q.msgs[0] = q.msgs[0], nil
	q.msgs = q.msgs[1:]
	q.count(-sizeInMemory(msg))
	if len(q.msgs) > 0 {
		q.signal()
	}
	return msg, false
}

// leave ends the queue, and the subscription with its last one.
func (q *feedQueue) leave() {
	q.feeds.mu.Lock()
	defer q.feeds.mu.Unlock()
	q.feed.mu.Lock()
	defer q.feed.mu.Unlock()
	q.clear()
	delete(q.feed.queues, q)
	if len(q.feed.queues) == 0 {
		delete(q.feeds.byFilter, q.feed.sub.Subject)
		_ = q.feed.sub.Unsubscribe() // It fails only if the connection is gone.
	}
}

func (q *feedQueue) count(bytes int64) {
	q.bytes += bytes
	q.feeds.queued.Add(bytes)
}

func (q *feedQueue) clear() {
	q.msgs = nil
	q.count(-q.bytes)
}

func (q *feedQueue) signal() {
	select {
	case q.ready <- struct{}{}:
	default:
	}
}
