package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// A stream with interest retention drops an event once all its consumers have read it,
// but a run may come to wait for that event later. So there a reader has a second
// consumer, which acknowledges an event only when no run can want it.

func retainerName(reader string) string { return reader + "-retain" }

// Retain has a stream with interest retention keep the events after a reader's place
// until [Sources.Release]. Any other stream needs no such help.
func (ss Sources) Retain(ctx context.Context, name string, at Place) error {
	stream, err := ss.bus.js.Stream(ctx, at.Stream)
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
			FilterSubject: filterOf(at.Pattern),
			DeliverPolicy: jetstream.DeliverByStartSequencePolicy,
			OptStartSeq:   at.Seq + 1,
			AckPolicy:     jetstream.AckAllPolicy,
			AckWait:       AckWait,
			HeadersOnly:   true,
		})
	}
	if err != nil && !errors.Is(err, jetstream.ErrConsumerExists) {
		return fmt.Errorf("add a consumer to the stream %s: %w", at.Stream, err)
	}
	return nil
}

// Release lets go of the events from before a time, if [Sources.Retain] kept any.
func (ss Sources) Release(ctx context.Context, name string, at Place, before time.Time) error {
	consumer, err := ss.bus.js.Consumer(ctx, at.Stream, retainerName(name))
	if errors.Is(err, jetstream.ErrConsumerNotFound) || errorCode(err) == jetstream.JSErrCodeStreamNotFound {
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
	var newest receipt
	for msg := range batch.Messages() {
		meta, err := msg.Metadata()
		if err != nil {
			return false, err
		}
		if meta.Timestamp.Before(before) && meta.Sequence.Stream > newest.seq {
			newest = receipt{seq: meta.Sequence.Stream, msg: msg}
		}
	}
	if newest.msg == nil {
		return false, batch.Error()
	}
	return true, newest.msg.DoubleAck(ctx)
}
