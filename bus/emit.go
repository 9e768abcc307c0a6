package bus

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/internal/chain"
)

// ErrUnconfirmed means that an event was published to a stream that cannot say whether it stored it.
var ErrUnconfirmed = errors.New("the event was sent, and may not be stored")

// Emit publishes a structured CloudEvent, and returns once the stream that holds the
// subject has stored it. If there is no such stream, its name is empty.
func (b *Bus) Emit(ctx context.Context, subject, msgID string, header nats.Header, cloudEvent []byte) (stream string, err error) {
	streams, err := b.Sources.overlapping(ctx, subject)
	if err == nil && len(streams) == 0 {
		b.Sources.Refresh(ctx) // A trigger on the subject may have been saved a moment ago.
		streams, err = b.Sources.overlapping(ctx, subject)
	}
	if err != nil {
		return "", err
	}
	msg := &nats.Msg{Subject: subject, Data: cloudEvent, Header: nats.Header{}}
	maps.Copy(msg.Header, header)
	chain.Inject(ctx, msg.Header)
	msg.Header.Set("Content-Type", "application/cloudevents+json")
	msg.Header.Set(jetstream.MsgIDHeader, msgID)
	var holder jetstream.StreamConfig
	if len(streams) > 0 {
		holder = streams[0].Config
	}
	switch {
	case holder.Name != "" && !holder.NoAck:
		_, err = b.publish(ctx, msg)
	case holder.Name != "" && holder.Retention == jetstream.LimitsPolicy: // Any other may be done with it before it is read back.
		err = b.publishUnacked(ctx, streams[0], msg)
	default:
		if err = b.nc.PublishMsg(msg); err == nil {
			err = b.Flush(ctx)
		}
		if err == nil && holder.Name != "" {
			err = fmt.Errorf("%w: the stream %s confirms nothing; turn its no_ack off, or give it limits retention", ErrUnconfirmed, holder.Name)
		}
	}
	if err != nil {
		return "", fmt.Errorf("publish on %s: %w", subject, err)
	}
	return holder.Name, nil
}

// publishUnacked reads a message back from a stream that acknowledges nothing.
func (b *Bus) publishUnacked(ctx context.Context, stream *jetstream.StreamInfo, msg *nats.Msg) error {
	mark := rand.Text() // A repeat that the stream dropped could not be told from one that was lost.
	msg.Header.Set(jetstream.MsgIDHeader, mark)
	if err := b.nc.PublishMsg(msg); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	for seen, pause := stream.State.LastSeq, time.Millisecond; ; {
		stored, err := b.next(ctx, stream.Config.Name, msg.Subject, seen+1)
		switch {
		case err == nil && stored.Header.Get(jetstream.MsgIDHeader) == mark:
			return nil
		case err == nil:
			seen = stored.Seq
		case errors.Is(err, ErrNotFound), passing(err):
			if err := Pause(ctx, pause); err != nil {
				return fmt.Errorf("the stream %s has not stored it, and may be full: %w", stream.Config.Name, err)
			}
			pause = min(2*pause, time.Second/4)
		default:
			return err
		}
	}
}
