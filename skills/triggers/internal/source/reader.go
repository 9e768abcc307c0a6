package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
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

	// logReaderExpiry is how long an unused consumer keeps the log of runs from being trimmed.
	// A reader that comes back later finds in the archive what it missed.
	logReaderExpiry = 7 * 24 * time.Hour
)

// Reader reads a pattern in the stream's order, in batches, from a position that its caller
// keeps. Its durable consumer makes reading fast, shows the lag, and keeps messages in a stream
// with interest retention. It is not safe for concurrent use.
//
// A consumer by itself breaks the order, since it sends new messages ahead of those that a dead
// reader took. So wherever deliveries are not consecutive, the reader looks in the stream for
// what lies between. In the log of runs, it first looks in the archive for what was trimmed
// before it had a consumer.
type Reader struct {
	bus      *bus.Bus
	consumer jetstream.Consumer
	stream   string
	filter   string

	pull     jetstream.MessageBatch
	endPull  context.CancelFunc
	pullSize int
	// read is the sequence of the last message that Next has read, and returned is that of the last
	// that it returned. They differ only after a void event.
	read, returned uint64
	// follows is the consumer's sequence for a delivery that leaves no gap, or 0.
	follows uint64
	unacked []pulled

	// sealedFrom is the position from which the archive has yet to be read, or nil once it has been.
	sealedFrom *kv.Position
	nextSealed func() (bus.Msg, error, bool)
	stopSealed func()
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
	var expiry time.Duration
	if at.Stream == bus.RunStream {
		expiry = logReaderExpiry
	}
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

			InactiveThreshold: expiry,
		})
		if errors.Is(err, jetstream.ErrConsumerExists) {
			consumer, err = b.JetStream().Consumer(ctx, at.Stream, name)
		}
	case err == nil:
		config := consumer.CachedInfo().Config
		if config.FilterSubject != filter || config.InactiveThreshold == 0 && expiry > 0 {
			config.FilterSubject, config.InactiveThreshold = filter, cmp.Or(config.InactiveThreshold, expiry)
			consumer, err = b.JetStream().UpdateConsumer(ctx, at.Stream, config)
		}
	}
	if err == nil && at.Stream == bus.EventStream {
		err = capture(ctx, b, false)
	}
	if err != nil {
		return nil, fmt.Errorf("attach to the stream %s: %w", at.Stream, err)
	}
	r := &Reader{bus: b, consumer: consumer, stream: at.Stream, filter: filter, read: at.Seq, pullSize: 16}
	// A restored consumer may start past the position, but only because nothing between was for it.
	if info := consumer.CachedInfo(); at.Stream == bus.RunStream && at.Time.Before(info.Created) && info.Config.OptStartSeq <= at.Seq+1 {
		r.sealedFrom = &at
	}
	return r, nil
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
func (r *Reader) Next(ctx context.Context) ([]bus.Msg, error) { return r.next(ctx, nil) }

// NextWithin is [Reader.Next] for a caller that can wait for less than a second.
func (r *Reader) NextWithin(ctx context.Context, wait time.Duration) ([]bus.Msg, error) {
	return r.next(ctx, time.After(wait))
}

// Watermark returns the present, by the clock of the stream's leader, if Next has returned every
// message that was stored before then. Otherwise it returns the zero time.
func (r *Reader) Watermark(ctx context.Context) (time.Time, error) {
	info, err := r.bus.Streams.Info(ctx, r.stream)
	if err != nil {
		return time.Time{}, fmt.Errorf("look at the stream %s: %w", r.stream, err)
	}
	last, err := r.bus.Streams.Last(ctx, r.stream, r.filter)
	if err != nil && !errors.Is(err, bus.ErrNotFound) {
		return time.Time{}, err
	}
	if last.Seq > r.read || r.sealedFrom != nil {
		return time.Time{}, nil
	}
	return info.TimeStamp, nil
}

func (r *Reader) next(ctx context.Context, giveUp <-chan time.Time) (msgs []bus.Msg, _ error) {
	stored, err := r.nextStored(ctx, giveUp)
	if len(stored) > 0 && err == nil {
		// A wait that is stored too late for these reads back from the leader, and must find them there.
		err = r.bus.Streams.AwaitLeader(ctx, r.stream, r.read)
	}
	for i := 0; i < len(stored) && err == nil; i++ {
		var valid bool
		stored[i], valid, err = asPublished(ctx, r.bus, r.stream, stored[i])
		if valid {
			msgs, r.returned = append(msgs, stored[i]), stored[i].Seq
		}
	}
	if err != nil {
		return nil, fmt.Errorf("read the stream %s: %w", r.stream, err)
	}
	return msgs, nil
}

func (r *Reader) nextStored(ctx context.Context, giveUp <-chan time.Time) (msgs []bus.Msg, err error) {
	if r.sealedFrom != nil {
		msgs, err = r.sealed(ctx)
		if len(msgs) > 0 || err != nil {
			return msgs, err
		}
	}
	if taken := r.consumer.CachedInfo().Delivered.Stream; taken > r.read {
		// An earlier reader took these, and they would be sent again only after AckWait.
		msgs, err = r.missed(ctx, taken)
		r.read = taken
		return msgs, err
	}
	return r.delivered(ctx, giveUp)
}

// sealed returns the next of the events that were trimmed before the consumer was made. All later
// ones have waited for it. The read stays open between calls, until [Reader.Close].
func (r *Reader) sealed(ctx context.Context) (msgs []bus.Msg, _ error) {
	if r.nextSealed == nil {
		after := bus.Msg{Seq: r.sealedFrom.Seq, Time: r.sealedFrom.Time.Add(-time.Second)} // Leaders' clocks differ.
		r.nextSealed, r.stopSealed = iter.Pull2(r.bus.Runs.Trimmed(ctx, r.filter, after, r.consumer.CachedInfo().Created))
	}
	for bytes := 0; len(msgs) < maxReadBatch && bytes < maxReadBytes; {
		msg, err, more := r.nextSealed()
		if err != nil {
			return nil, err
		}
		if !more {
			r.sealedFrom = nil
			break
		}
		msgs, bytes, r.read = append(msgs, msg), bytes+len(msg.Data), max(r.read, msg.Seq)
	}
	return msgs, nil
}

// Close ends a read of the archive that is under way.
func (r *Reader) Close() {
	if r.stopSealed != nil {
		r.stopSealed()
	}
}

// delivered returns what the consumer sends, without repeats and with its gaps filled.
func (r *Reader) delivered(ctx context.Context, giveUp <-chan time.Time) ([]bus.Msg, error) {
	deliveries, err := r.receive(ctx, giveUp)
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
func (r *Reader) receive(ctx context.Context, giveUp <-chan time.Time) (got []pulled, err error) {
	if r.pull == nil {
		limit := cmp.Or(r.consumer.CachedInfo().Config.MaxRequestBatch, maxReadBatch)
		ctx, r.endPull = context.WithTimeout(ctx, pullExpiry)
		r.pull, err = r.consumer.Fetch(min(r.pullSize, limit), jetstream.FetchContext(ctx))
		if err != nil {
			r.endPull()
			return nil, err
		}
	}
	for {
		var msg jetstream.Msg
		select {
		case msg = <-r.pull.Messages():
		case <-giveUp:
			return got, nil
		}
		if msg == nil { // The pull has ended.
			break
		}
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
	if at.Seq >= r.returned {
		at.Seq = max(at.Seq, r.read) // Or a void event would keep the log from being trimmed.
	}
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
