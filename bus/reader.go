package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go/jetstream"
)

const (
	// readerMark is the metadata that tells a [Reader]'s consumer from a user's own.
	readerMark = "keel.reader"

	maxReadBatch = 1000
	maxReadBytes = 16 << 20
)

// Reader reads a pattern in the stream's order, in batches, from a place that its
// caller keeps. Its durable consumer makes reading fast, shows the lag, and keeps
// messages in a stream with interest retention. It is not safe for concurrent use.
//
// A consumer by itself breaks the order, since it sends new messages ahead of those
// that a dead reader took. So wherever deliveries do not follow on from each other,
// the reader looks in the stream for what lies between.
type Reader struct {
	bus      *Bus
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
	unacked []receipt
}

type receipt struct {
	seq uint64
	msg jetstream.Msg
}

// Attach returns the reader of a name, and creates its consumer if there is none.
// Events that are published after it returns are kept for that reader.
func (ss Sources) Attach(ctx context.Context, name string, at Place) (*Reader, error) {
	filter := filterOf(at.Pattern)
	consumer, err := ss.bus.js.Consumer(ctx, at.Stream, name)
	switch {
	case errors.Is(err, jetstream.ErrConsumerNotFound):
		consumer, err = ss.bus.js.CreateConsumer(ctx, at.Stream, jetstream.ConsumerConfig{
			Durable:       name,
			Metadata:      map[string]string{readerMark: "true"},
			FilterSubject: filter,
			DeliverPolicy: jetstream.DeliverByStartSequencePolicy,
			OptStartSeq:   at.Seq + 1,
			AckPolicy:     jetstream.AckAllPolicy,
			AckWait:       AckWait,
		})
		if errors.Is(err, jetstream.ErrConsumerExists) {
			consumer, err = ss.bus.js.Consumer(ctx, at.Stream, name)
		}
	case err == nil && consumer.CachedInfo().Config.FilterSubject != filter:
		config := consumer.CachedInfo().Config
		config.FilterSubject = filter
		consumer, err = ss.bus.js.UpdateConsumer(ctx, at.Stream, config)
	}
	if err == nil && at.Stream == EventStream {
		_, _, err = ss.capture(ctx, false)
	}
	if err != nil {
		return nil, fmt.Errorf("attach to the stream %s: %w", at.Stream, err)
	}
	return &Reader{bus: ss.bus, consumer: consumer, stream: at.Stream, filter: filter, read: at.Seq, pullSize: 16}, nil
}

// Detach removes a reader's consumers, if they are there.
func (ss Sources) Detach(ctx context.Context, name string, at Place) error {
	if at.Stream == "" {
		return nil
	}
	for _, consumer := range []string{retainerName(name), name} {
		err := ss.bus.js.DeleteConsumer(ctx, at.Stream, consumer)
		if err != nil && !errors.Is(err, jetstream.ErrConsumerNotFound) && errorCode(err) != jetstream.JSErrCodeStreamNotFound {
			return fmt.Errorf("detach from the stream %s: %w", at.Stream, err)
		}
	}
	return nil
}

// Lag returns how many messages a reader has yet to acknowledge.
func (ss Sources) Lag(ctx context.Context, name string, at Place) (uint64, error) {
	consumer, err := ss.bus.js.Consumer(ctx, at.Stream, name)
	if err != nil {
		return 0, fmt.Errorf("look at the stream %s: %w", at.Stream, err)
	}
	return lag(consumer.CachedInfo()), nil
}

func lag(c *jetstream.ConsumerInfo) uint64 { return c.NumPending + uint64(max(c.NumAckPending, 0)) }

// Next returns the messages that are ready, or none if a second passes without any.
// A pull stays open between calls until ctx ends. After an error, attach again.
func (r *Reader) Next(ctx context.Context) (msgs []Msg, err error) {
	if taken := r.consumer.CachedInfo().Delivered.Stream; taken > r.read {
		// An earlier reader took these, and they would be sent again only after AckWait.
		msgs, err = r.missed(ctx, taken)
		r.read = taken
	} else {
		msgs, err = r.delivered(ctx)
	}
	if len(msgs) > 0 && err == nil {
		// Whoever comes too late for these looks back at the leader, and must find them there.
		err = r.bus.awaitLeader(ctx, r.stream, r.read)
	}
	for i := 0; i < len(msgs) && err == nil; i++ {
		msgs[i], err = r.bus.Sources.asPublished(ctx, r.stream, msgs[i])
	}
	if err != nil {
		return nil, fmt.Errorf("read the stream %s: %w", r.stream, err)
	}
	return msgs, nil
}

// delivered returns what the consumer sends, without repeats and with its gaps filled.
func (r *Reader) delivered(ctx context.Context) ([]Msg, error) {
	deliveries, err := r.receive(ctx)
	if err != nil {
		return nil, err
	}
	msgs := make([]Msg, 0, len(deliveries))
	for _, d := range deliveries {
		seq := d.meta.Sequence
		inLine := seq.Stream == r.read+1 || d.meta.NumDelivered == 1 && seq.Consumer == r.follows
		if r.follows = 0; d.meta.NumDelivered == 1 && seq.Stream >= r.read {
			r.follows = seq.Consumer + 1
		}
		r.unacked = append(r.unacked, receipt{seq: seq.Stream, msg: d.msg})
		if seq.Stream <= r.read {
			continue
		}
		if !inLine {
			missed, err := r.missed(ctx, seq.Stream-1)
			if err != nil {
				return nil, err
			}
			msgs = append(msgs, missed...)
		}
		msgs = append(msgs, Msg{Subject: d.msg.Subject(), Seq: seq.Stream, Time: d.meta.Timestamp, Header: d.msg.Headers(), Data: d.msg.Data()})
		r.read = seq.Stream
	}
	return msgs, nil
}

// missed reads from the stream what the consumer has passed, up to a sequence.
func (r *Reader) missed(ctx context.Context, upTo uint64) ([]Msg, error) {
	if upTo <= r.read {
		return nil, nil
	}
	if err := r.bus.awaitLeader(ctx, r.stream, upTo); err != nil {
		return nil, err
	}
	return r.bus.between(ctx, r.stream, r.filter, r.read, upTo)
}

type pulled struct {
	msg  jetstream.Msg
	meta *jetstream.MsgMetadata
}

// receive returns as soon as the server has no more, and leaves the pull open for the next call.
func (r *Reader) receive(ctx context.Context) (got []pulled, err error) {
	if r.pull == nil {
		limit := cmp.Or(r.consumer.CachedInfo().Config.MaxRequestBatch, maxReadBatch)
		ctx, r.endPull = context.WithTimeout(ctx, pullExpiry)
		if r.pull, err = r.consumer.Fetch(min(r.pullSize, limit), jetstream.FetchContext(ctx)); err != nil {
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
		if got = append(got, pulled{msg, meta}); meta.NumPending == 0 && len(r.pull.Messages()) == 0 {
			return got, nil
		}
	}
	r.endPull()
	if err, r.pull = r.pull.Error(), nil; errors.Is(err, context.DeadlineExceeded) {
		return got, nil // The server was late to say that the pull had expired.
	}
	return got, err
}

// Ack says that the caller has stored its place. A lost ack costs only another delivery.
func (r *Reader) Ack(at Place) {
	var last receipt
	r.unacked = slices.DeleteFunc(r.unacked, func(u receipt) bool {
		if u.seq <= at.Seq && u.seq >= last.seq {
			last = u
		}
		return u.seq <= at.Seq
	})
	if last.msg != nil {
		_ = last.msg.Ack()
	}
}
