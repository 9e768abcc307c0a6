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

// AckWait is how long a silent worker keeps a message. Heartbeats keep a long call alive, so
// this is only the time that it takes to replace a dead worker.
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

// Errors by which a [Handler] gives up its message.
var (
	// ErrSuperseded means that a later delivery of the message has taken over. The consumer
	// sends neither an ack nor a nak, since either would take the message from that delivery.
	ErrSuperseded = errors.New("a later delivery has taken over")
	// ErrElsewhere means that another worker should have the message. It is redelivered after
	// 20 ms for each delivery so far, and a second at most.
	ErrElsewhere = errors.New("left to another worker")
)

// Delivery is a message from a [Queue].
type Delivery struct {
	Msg
	// Count is how often the message has been delivered, this time included.
	Count uint64
}

// Handler handles a delivery, and may take as long as it needs. If it returns nil, the message
// is acknowledged. After a [Permanent] error it is acknowledged too, with a [DamageReport].
// After any other error it is redelivered, by default once [AckWait] has passed.
type Handler func(Delivery) error

// Consumer runs a handler on the messages of a queue.
type Consumer struct {
	queues *Queues
	queue  Queue
	handle Handler
	log    *slog.Logger
	source jetstream.Consumer
	// slots has a token for each message that is being handled.
	slots chan struct{}
	// idle is where goroutines that have finished a message wait for the next.
	idle chan jetstream.Msg
	// acked says that there has been progress since the last checkpoint.
	acked atomic.Bool

	mu      sync.Mutex
	holding map[uint64]held
}

type held struct {
	msg   jetstream.Msg
	since time.Time
}

// Consumer joins a queue, and creates its durable consumer if there is none. Nothing is
// delivered until [Consumer.Run].
func (qs *Queues) Consumer(ctx context.Context, q Queue, log *slog.Logger, handle Handler) (*Consumer, error) {
	c := &Consumer{
		queues: qs, queue: q, handle: handle, log: log.With("consumer", q.name),
		slots: make(chan struct{}, q.limit), idle: make(chan jetstream.Msg), holding: map[uint64]held{},
	}
	return c, c.join(ctx)
}

// Run handles messages concurrently until ctx ends, and then waits for the handlers. It retries
// every error of the server, and creates the durable consumer again if that is deleted.
func (c *Consumer) Run(ctx context.Context) {
	var handlers, beats sync.WaitGroup
	finished := make(chan struct{})
	beats.Go(func() { c.keepAlive(finished) })
	if c.queue.stream == RunStream {
		beats.Go(func() { c.keepCheckpoints(finished) })
	}
	for ctx.Err() == nil {
		err := c.pull(ctx, &handlers)
		if err == nil {
			continue
		}
		if ended := Pause(ctx, 100*time.Millisecond); ended != nil {
			break
		}
		c.log.Debug("pull failed", "error", err)
		_ = c.join(ctx) // It may have been deleted. If this fails too, so does the next pull.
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

// work handles a message, and any that come soon after. Growing a new goroutine's stack costs
// more than most handlers do.
func (c *Consumer) work(ctx context.Context, msg jetstream.Msg) {
	for linger := time.NewTimer(pullExpiry); ; {
		c.deliver(ctx, msg)
		<-c.slots
		linger.Reset(pullExpiry)
		select {
		case msg = <-c.idle:
		case <-linger.C:
			return
		case <-ctx.Done():
			return
		}
	}
}

func (c *Consumer) deliver(ctx context.Context, msg jetstream.Msg) {
	meta, err := msg.Metadata()
	if err != nil {
		return
	}
	// A process that was frozen can be sent a message that it still holds, and must not handle it twice at once.
	first := c.hold(meta.Sequence.Stream, msg)
	if !first {
		return
	}
	err = c.handleOrReport(ctx, Delivery{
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
		c.log.Debug(err.Error(), "subject", withoutToken(msg.Subject()))
	case errors.Is(err, ErrElsewhere), ctx.Err() != nil:
		_ = msg.NakWithDelay(min(time.Duration(meta.NumDelivered)*20*time.Millisecond, time.Second))
	default:
		c.log.Warn("will try again", "subject", withoutToken(msg.Subject()), "error", err)
	}
}

// handleOrReport turns a permanent error into a report, so that a poison message is not
// redelivered for ever. It gives the handler no void event.
func (c *Consumer) handleOrReport(ctx context.Context, d Delivery) error {
	if c.queue.stream == RunStream {
		void, err := c.queues.runs.IsVoid(ctx, d.Msg)
		if void || err != nil {
			return err
		}
	}
	err := fmt.Errorf("its subject is %w", ErrUnreadable)
	if c.queue.readable == nil || c.queue.readable(d.Msg) {
		err = c.handle(d)
	}
	if !Permanent(err) {
		return err
	}
	c.queues.damage.Report(ctx, c.queue.stream, d.Msg, err)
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

// keepAlive sends the heartbeats that stop the server from redelivering the held messages.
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

func (c *Consumer) join(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	q := c.queue
	source, err := c.queues.streams.js.Consumer(ctx, q.stream, q.name)
	if errors.Is(err, jetstream.ErrConsumerNotFound) {
		source, err = c.queues.create(ctx, q)
	} else if err == nil {
		if config, changed := q.adapt(source.CachedInfo().Config); changed {
			source, err = c.queues.streams.js.UpdateConsumer(ctx, q.stream, config)
		}
	}
	if err != nil {
		return fmt.Errorf("join the consumer %s: %w", c.queue.name, err)
	}
	c.source = source
	c.queues.saveCheckpoint(q, source.CachedInfo())
	return nil
}

func (qs *Queues) create(ctx context.Context, q Queue) (jetstream.Consumer, error) {
	config, err := qs.resumed(ctx, q)
	if err != nil {
		return nil, err
	}
	source, err := qs.streams.js.CreateConsumer(ctx, q.stream, config)
	if errors.Is(err, jetstream.ErrConsumerExists) { // Another worker came first, from another checkpoint.
		return qs.streams.js.Consumer(ctx, q.stream, q.name)
	}
	return source, err
}
