package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
)

const (
	// readerMark is the metadata that tells a [Reader]'s consumer from a user's own.
	readerMark = "keel.reader"

	maxReadBatch = 1000
	maxReadBytes = 16 << 20
	pullExpiry   = time.Second
)

// Reader reads a pattern in the stream's order, in batches, from a position that its caller
// keeps. Its durable consumer makes reading fast, shows the lag, and keeps messages in a stream
// with interest retention. It is not safe for concurrent use.
//
// A consumer by itself breaks the order, since it sends new messages ahead of those that a dead
// reader took. So wherever deliveries are not consecutive, the reader looks in the stream for
// what lies between.
type Reader struct {
	bus      *bus.Bus
	consumer jetstream.Consumer
	stream   string
	filter   string

	pull     jetstream.MessageBatch
	endPull  context.CancelFunc
	pullSize int
	// read is the sequence of the last message that Next returned.
	read uint64
	// follows is the consumer's sequence for a delivery that leaves no gap, or 0.
	follows uint64
	unacked []pulled
}

// pulled is a message that the consumer has delivered.
type pulled struct {
	msg  jetstream.Msg
	meta *jetstream.MsgMetadata
}

// Attach returns a reader from a position, and creates the consumer of that name if there is
// none. Events that are published after it returns are kept for that reader.
func Attach(ctx context.Context, b *bus.Bus, name string, at kv.Position) (*Reader, error) {
	filter := bus.StoredPattern(at.Pattern)
	consumer, err := b.JetStream().Consumer(ctx, at.Stream, name)
	switch {
	case errors.Is(err, jetstream.ErrConsumerNotFound):
		consumer, err = b.JetStream().CreateConsumer(ctx, at.Stream, jetstream.ConsumerConfig{
			Durable:       name,
			Metadata:      map[string]string{readerMark: "true"},
			FilterSubject: filter,
			DeliverPolicy: jetstream.DeliverByStartSequencePolicy,
			OptStartSeq:   at.Seq + 1,
			AckPolicy:     jetstream.AckAllPolicy,
			AckWait:       bus.AckWait,
		})
		if errors.Is(err, jetstream.ErrConsumerExists) {
			consumer, err = b.JetStream().Consumer(ctx, at.Stream, name)
		}
	case err == nil && consumer.CachedInfo().Config.FilterSubject != filter:
		config := consumer.CachedInfo().Config
		config.FilterSubject = filter
		consumer, err = b.JetStream().UpdateConsumer(ctx, at.Stream, config)
	}
	if err == nil && at.Stream == bus.EventStream {
		_, _, err = capture(ctx, b, false)
	}
	if err != nil {
		return nil, fmt.Errorf("attach to the stream %s: %w", at.Stream, err)
	}
	return &Reader{bus: b, consumer: consumer, stream: at.Stream, filter: filter, read: at.Seq, pullSize: 16}, nil
}

// Detach removes a reader's consumers, if they are there.
func Detach(ctx context.Context, b *bus.Bus, name string, at kv.Position) error {
	if at.Stream == "" {
		return nil
	}
	for _, consumer := range []string{retainerName(name), name} {
		err := b.JetStream().DeleteConsumer(ctx, at.Stream, consumer)
		if err != nil && !errors.Is(err, jetstream.ErrConsumerNotFound) && !errors.Is(err, jetstream.ErrStreamNotFound) {
			return fmt.Errorf("detach from the stream %s: %w", at.Stream, err)
		}
	}
	return nil
}

// Next returns the messages that are ready, or none if a second passes without any.
// A pull stays open between calls until ctx ends. After an error, attach again.
func (r *Reader) Next(ctx context.Context) (msgs []bus.Msg, err error) {
	if taken := r.consumer.CachedInfo().Delivered.Stream; taken > r.read {
		// An earlier reader took these, and they would be sent again only after AckWait.
		msgs, err = r.missed(ctx, taken)
		r.read = taken
	} else {
		msgs, err = r.delivered(ctx)
	}
	if len(msgs) > 0 && err == nil {
		// A wait that is stored too late for these reads back from the leader, and must find them there.
		err = r.bus.Streams.AwaitLeader(ctx, r.stream, r.read)
	}
	for i := 0; i < len(msgs) && err == nil; i++ {
		msgs[i], err = asPublished(ctx, r.bus, r.stream, msgs[i])
	}
	if err != nil {
		return nil, fmt.Errorf("read the stream %s: %w", r.stream, err)
	}
	return msgs, nil
}

// delivered returns what the consumer sends, without repeats and with its gaps filled.
func (r *Reader) delivered(ctx context.Context) ([]bus.Msg, error) {
	deliveries, err := r.receive(ctx)
	if err != nil {
		return nil, err
	}
	msgs := make([]bus.Msg, 0, len(deliveries))
	for _, d := range deliveries {
		seq := d.meta.Sequence
		consecutive := seq.Stream == r.read+1 || d.meta.NumDelivered == 1 && seq.Consumer == r.follows
		r.follows = 0
		if d.meta.NumDelivered == 1 && seq.Stream >= r.read {
			r.follows = seq.Consumer + 1
		}
		r.unacked = append(r.unacked, d)
		if seq.Stream <= r.read {
			continue
		}
		if !consecutive {
			missed, err := r.missed(ctx, seq.Stream-1)
			if err != nil {
				return nil, err
			}
			msgs = append(msgs, missed...)
		}
		msgs = append(msgs, bus.Msg{Subject: d.msg.Subject(), Seq: seq.Stream, Time: d.meta.Timestamp, Header: d.msg.Headers(), Data: d.msg.Data()})
		r.read = seq.Stream
	}
	return msgs, nil
}

// missed reads from the stream the messages up to a sequence that the consumer has skipped.
func (r *Reader) missed(ctx context.Context, upTo uint64) ([]bus.Msg, error) {
	if upTo <= r.read {
		return nil, nil
	}
	if err := r.bus.Streams.AwaitLeader(ctx, r.stream, upTo); err != nil {
		return nil, err
	}
	return r.bus.Streams.Between(ctx, r.stream, r.filter, r.read, upTo)
}

// receive returns as soon as the server has no more, and leaves the pull open for the next call.
func (r *Reader) receive(ctx context.Context) (got []pulled, err error) {
	if r.pull == nil {
		limit := cmp.Or(r.consumer.CachedInfo().Config.MaxRequestBatch, maxReadBatch)
		ctx, r.endPull = context.WithTimeout(ctx, pullExpiry)
		r.pull, err = r.consumer.Fetch(min(r.pullSize, limit), jetstream.FetchContext(ctx))
		if err != nil {
			r.endPull()
			return nil, err
		}
	}
	for msg := range r.pull.Messages() {
		meta, err := msg.Metadata()
		if err != nil {
			return nil, err
		}
		// A pull is bounded by count or by bytes, not both, so the count follows the sizes seen.
		r.pullSize = min(r.pullSize+1, maxReadBatch, 1+maxReadBytes/(1+len(msg.Data())))
		got = append(got, pulled{msg, meta})
		if meta.NumPending == 0 && len(r.pull.Messages()) == 0 {
			return got, nil
		}
	}
	r.endPull()
	err, r.pull = r.pull.Error(), nil
	if errors.Is(err, context.DeadlineExceeded) {
		return got, nil // The server was late to say that the pull had expired.
	}
	return got, err
}

// Ack acknowledges the messages up to a position that the caller has stored. A lost ack costs
// only another delivery.
func (r *Reader) Ack(at kv.Position) {
	var last jetstream.Msg
	var lastSeq uint64
	r.unacked = slices.DeleteFunc(r.unacked, func(p pulled) bool {
		seq := p.meta.Sequence.Stream
		if seq <= at.Seq && seq >= lastSeq {
			last, lastSeq = p.msg, seq
		}
		return seq <= at.Seq
	})
	if last != nil {
		_ = last.Ack()
	}
}

// A stream with interest retention drops an event once all its consumers have read it, but a run
// may come to wait for that event later. So there a reader has a second consumer, which
// acknowledges an event only when no run can want it.

func retainerName(reader string) string { return reader + "-retain" }

// Retain has a stream with interest retention keep the events after a reader's position until
// [Release]. It does nothing to any other stream.
func Retain(ctx context.Context, b *bus.Bus, name string, at kv.Position) error {
	stream, err := b.JetStream().Stream(ctx, at.Stream)
	if err != nil {
		return fmt.Errorf("look at the stream %s: %w", at.Stream, err)
	}
	if stream.CachedInfo().Config.Retention != jetstream.InterestPolicy {
		return nil
	}
	_, err = stream.Consumer(ctx, retainerName(name))
	if errors.Is(err, jetstream.ErrConsumerNotFound) {
		_, err = stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
			Durable:       retainerName(name),
			FilterSubject: bus.StoredPattern(at.Pattern),
			DeliverPolicy: jetstream.DeliverByStartSequencePolicy,
			OptStartSeq:   at.Seq + 1,
			AckPolicy:     jetstream.AckAllPolicy,
			AckWait:       bus.AckWait,
			HeadersOnly:   true,
		})
	}
	if err != nil && !errors.Is(err, jetstream.ErrConsumerExists) {
		return fmt.Errorf("add a consumer to the stream %s: %w", at.Stream, err)
	}
	return nil
}

// Release lets go of the events from before a time, if [Retain] kept any.
func Release(ctx context.Context, b *bus.Bus, name string, at kv.Position, before time.Time) error {
	consumer, err := b.JetStream().Consumer(ctx, at.Stream, retainerName(name))
	if errors.Is(err, jetstream.ErrConsumerNotFound) || errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil
	}
	for more := true; more && err == nil; {
		more, err = releaseBatch(ctx, consumer, before)
	}
	if err != nil {
		return fmt.Errorf("release the events of the stream %s: %w", at.Stream, err)
	}
	return nil
}

// releaseBatch leaves newer events unacknowledged, so they come again the next time.
func releaseBatch(ctx context.Context, consumer jetstream.Consumer, before time.Time) (more bool, err error) {
	batch, err := consumer.FetchNoWait(min(cmp.Or(consumer.CachedInfo().Config.MaxRequestBatch, maxReadBatch), maxReadBatch))
	if err != nil {
		return false, err
	}
	var newest jetstream.Msg
	var newestSeq uint64
	for msg := range batch.Messages() {
		meta, err := msg.Metadata()
		if err != nil {
			return false, err
		}
		if meta.Timestamp.Before(before) && meta.Sequence.Stream > newestSeq {
			newest, newestSeq = msg, meta.Sequence.Stream
		}
	}
	if newest == nil {
		return false, batch.Error()
	}
	return true, newest.DoubleAck(ctx)
}
