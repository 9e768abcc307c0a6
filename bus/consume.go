package bus

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// AckWait is how long a silent worker keeps a message. Heartbeats keep a long
// call alive, so this is the time to take over from a dead worker, and no more.
const AckWait = 2 * time.Second

const (
	heartbeat = AckWait / 6
	// A frozen worker's pull still takes messages, so pulls are small and brief.
	pullBatch  = 32
	pullExpiry = time.Second
	// A stream takes only so many consumers, so those of tools and agents that are
	// long gone must go too. One that is made again resumes from its checkpoint.
	unusedFor = 30 * 24 * time.Hour
)

var (
	// ErrSuperseded is a handler's word that a later delivery of its message has
	// taken over. An ack or a nak would pull the message from under that one.
	ErrSuperseded = errors.New("a later delivery has taken over")
	// ErrElsewhere is a handler's word that another worker should have its message.
	ErrElsewhere = errors.New("left to another worker")
)

// Handler handles a delivery. The message is acknowledged if it returns nil, set
// aside if its error is [Permanent], and delivered again otherwise.
type Handler func(Delivery) error

// Consumer runs a handler on the messages of a queue.
type Consumer struct {
	bus    *Bus
	queue  Queue
	handle Handler
	log    *slog.Logger
	source jetstream.Consumer
	slots  chan struct{}
	idle   chan jetstream.Msg
	// acked says that there has been progress since the last checkpoint.
	acked atomic.Bool

	mu      sync.Mutex
	holding map[uint64]held
}

type held struct {
	msg   jetstream.Msg
	since time.Time
}

// Consumer joins a queue, and creates it if it is new.
func (qs Queues) Consumer(ctx context.Context, q Queue, log *slog.Logger, handle Handler) (*Consumer, error) {
	c := &Consumer{
		bus: qs.bus, queue: q, handle: handle, log: log.With("consumer", q.name),
		slots: make(chan struct{}, q.limit), idle: make(chan jetstream.Msg), holding: map[uint64]held{},
	}
	return c, c.join(ctx)
}

func (c *Consumer) join(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	q := c.queue
	source, err := c.bus.js.Consumer(ctx, q.stream, q.name)
	if errors.Is(err, jetstream.ErrConsumerNotFound) {
		source, err = c.create(ctx)
	} else if err == nil {
		if config, changed := q.adapt(source.CachedInfo().Config); changed {
			source, err = c.bus.js.UpdateConsumer(ctx, q.stream, config)
		}
	}
	if err != nil {
		return fmt.Errorf("join the consumer %s: %w", c.queue.name, err)
	}
	c.source = source
	c.bus.Queues.saveCheckpoint(q, source.CachedInfo())
	return nil
}

func (c *Consumer) create(ctx context.Context) (jetstream.Consumer, error) {
	config, err := c.bus.Queues.resumed(ctx, c.queue)
	if err != nil {
		return nil, err
	}
	source, err := c.bus.js.CreateConsumer(ctx, c.queue.stream, config)
	if errors.Is(err, jetstream.ErrConsumerExists) { // Another worker came first, from another checkpoint.
		return c.bus.js.Consumer(ctx, c.queue.stream, c.queue.name)
	}
	return source, err
}

// keepCheckpoints saves one now and then, and a last one when the consumer has finished.
func (c *Consumer) keepCheckpoints(finished <-chan struct{}) {
	ticker := time.NewTicker(checkpointEvery)
	defer ticker.Stop()
	for {
		select {
		case <-finished:
			c.checkpoint()
			return
		case <-ticker.C:
			c.checkpoint()
		}
	}
}

func (c *Consumer) checkpoint() {
	if !c.acked.Swap(false) {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	source, err := c.bus.js.Consumer(ctx, c.queue.stream, c.queue.name)
	if err != nil {
		c.acked.Store(true) // The one before holds meanwhile.
		return
	}
	c.bus.Queues.saveCheckpoint(c.queue, source.CachedInfo())
}

// Run handles messages until ctx ends, then waits for the handlers.
func (c *Consumer) Run(ctx context.Context) {
	var handlers, beats sync.WaitGroup
	finished := make(chan struct{})
	beats.Go(func() { c.keepAlive(finished) })
	if c.queue.stream == runStream {
		beats.Go(func() { c.keepCheckpoints(finished) })
	}
	for ctx.Err() == nil {
		if err := c.pull(ctx, &handlers); err != nil && Pause(ctx, 100*time.Millisecond) == nil {
			c.log.Debug("pull failed", "error", err)
			_ = c.join(ctx) // It may have been deleted. If this fails too, so does the next pull.
		}
	}
	handlers.Wait()
	close(finished)
	beats.Wait()
}

// pull asks for no more messages than it can begin at once, so none waits unseen in a buffer.
func (c *Consumer) pull(ctx context.Context, handlers *sync.WaitGroup) error {
	select {
	case c.slots <- struct{}{}:
		<-c.slots
	case <-ctx.Done():
		return nil
	}
	pullCtx, cancel := context.WithTimeout(ctx, pullExpiry)
	defer cancel()
	batch, err := c.source.Fetch(min(pullBatch, cap(c.slots)-len(c.slots)), jetstream.FetchContext(pullCtx))
	if err != nil {
		return err
	}
	for msg := range batch.Messages() {
		c.slots <- struct{}{}
		select {
		case c.idle <- msg:
		default:
			handlers.Go(func() { c.work(ctx, msg) })
		}
	}
	if err := batch.Error(); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return nil // The server is only busy. Joining again would make it busier.
}

// work handles a message, and any that come soon after. Growing a new goroutine's stack costs more than most handlers do.
func (c *Consumer) work(ctx context.Context, msg jetstream.Msg) {
	for bored := time.NewTimer(pullExpiry); ; {
		c.deliver(ctx, msg)
		<-c.slots
		bored.Reset(pullExpiry)
		select {
		case msg = <-c.idle:
		case <-bored.C:
			return
		case <-ctx.Done():
			return
		}
	}
}

func (c *Consumer) deliver(ctx context.Context, msg jetstream.Msg) {
	meta, err := msg.Metadata()
	// A process that was paused can be handed a message that it still holds. It is not its own successor.
	if err != nil || !c.hold(meta.Sequence.Stream, msg) {
		return
	}
	err = c.handleOrSetAside(ctx, Delivery{
		Msg:   Msg{Subject: msg.Subject(), Seq: meta.Sequence.Stream, Time: meta.Timestamp, Header: msg.Headers(), Data: msg.Data()},
		Count: meta.NumDelivered,
	})
	c.release(meta.Sequence.Stream)

	// A lost ack or nak costs only another delivery.
	switch {
	case err == nil:
		_ = msg.Ack()
		c.acked.Store(true)
	case errors.Is(err, ErrSuperseded):
		c.log.Debug(err.Error(), "subject", msg.Subject())
	case errors.Is(err, ErrElsewhere), ctx.Err() != nil:
		_ = msg.NakWithDelay(min(time.Duration(meta.NumDelivered)*20*time.Millisecond, time.Second))
	default:
		c.log.Warn("will try again", "subject", msg.Subject(), "error", err)
	}
}

func (c *Consumer) handleOrSetAside(ctx context.Context, d Delivery) error {
	err := fmt.Errorf("its subject is %w", ErrUnreadable)
	if c.queue.readable == nil || c.queue.readable(d.Msg) {
		err = c.handle(d)
	}
	if !Permanent(err) {
		return err
	}
	c.bus.Store.SetAside(ctx, c.queue.stream, d.Msg, err)
	return nil
}

func (c *Consumer) hold(seq uint64, msg jetstream.Msg) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, taken := c.holding[seq]
	if !taken {
		c.holding[seq] = held{msg: msg, since: time.Now()}
	}
	return !taken
}

func (c *Consumer) release(seq uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.holding, seq)
}

func (c *Consumer) keepAlive(finished <-chan struct{}) {
	ticker := time.NewTicker(heartbeat)
	defer ticker.Stop()
	for {
		select {
		case <-finished:
			return
		case <-ticker.C:
		}
		c.mu.Lock()
		for _, h := range c.holding {
			if time.Since(h.since) > heartbeat/2 {
				_ = h.msg.InProgress()
			}
		}
		c.mu.Unlock()
	}
}
