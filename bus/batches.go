package bus

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus/internal/inproc"
	"github.com/keel-agents/keel/events"
)

// BatchStream holds the events that wait in the batches of triggers. The first trigger with a batch creates it.
const BatchStream = "KEEL_BATCHES"

// The most messages that [Streams.SwapAtomic] takes, and the size after which it should get no more.
const (
	MaxAtomic      = inproc.MaxBatch
	MaxAtomicBytes = inproc.MaxBatchBytes
)

// SwapAtomic is [Streams.Swap] with one flush, which stores none of the messages before head after a conflict.
// It also returns [ErrConflict] if another write is in flight. The stream must allow atomic batches.
//
// head goes last, so that a write which a power cut tears cannot keep it and lose the others.
func (s *Streams) SwapAtomic(ctx context.Context, stream string, head *nats.Msg, after uint64, before []*nats.Msg) (uint64, error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	guard(head, head.Subject, after)
	last, err := s.embedded.PublishBatch(s.connFor(stream), stream, append(before, head))
	if code := errorCode(err); code == jetstream.JSErrCodeStreamWrongLastSequence || code == jetstream.JSErrCodeStreamWrongLastSequenceConstant {
		return 0, ErrConflict
	}
	return last, err
}

// BatchedEvent says whose an event in [BatchStream] is, and where it came from.
type BatchedEvent struct {
	Caller events.Caller `json:"caller,omitzero"`
	Cause  events.Cause  `json:"cause"`
}

// ReadBatchedEvent returns the zero value for a message of [BatchStream] that is no event.
func ReadBatchedEvent(msg Msg) BatchedEvent {
	var record struct {
		Entry BatchedEvent `json:"entry"`
	}
	_ = json.Unmarshal(msg.Data, &record) // Some of the stream's messages are not JSON.
	return record.Entry
}

// searchBatches finds the owners' events that wait in batches, and the originals of those.
func (h *Holdings) searchBatches(ctx context.Context) error {
	for msg, err := range h.bus.Streams.Scan(ctx, BatchStream, ">", 0) {
		if errors.Is(err, ErrNoStreams) {
			return nil
		}
		if err != nil {
			return err
		}
		event := ReadBatchedEvent(msg)
		if owner := event.Caller.Owner(); owner == (events.Owner{}) || !h.owns(owner) {
			continue
		}
		h.batched = append(h.batched, msg.Seq)
		if err := h.addCause(ctx, &event.Cause); err != nil {
			return err
		}
	}
	return nil
}

// addBatch finds the events that one prompt was made of.
func (h *Holdings) addBatch(ctx context.Context, batch *events.Batch) error {
	for seq := range batch.Sequences() {
		event, err := h.bus.Streams.At(ctx, EventStream, seq)
		switch {
		case errors.Is(err, ErrNotFound), errors.Is(err, ErrNoStreams):
		case err != nil:
			return err
		case !event.Time.Before(batch.Since) && !event.Time.After(batch.Until): // The stream may have been created again.
			h.causes[seq] = true
		}
	}
	return nil
}
