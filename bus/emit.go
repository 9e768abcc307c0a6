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

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/chain"
)

// ErrUnconfirmed means that an event was published to a stream that cannot say whether it stored it.
var ErrUnconfirmed = errors.New("the event was sent, and may not be stored")

// Emit publishes a structured CloudEvent on any subject, and returns once the stream that
// holds the subject has stored it. It returns that stream's name, or "" if there is none.
// A stream that acknowledges writes drops a repeat of msgID within its duplicate window.
// One that neither acknowledges nor keeps messages gives [ErrUnconfirmed].
func (b *Bus) Emit(ctx context.Context, subject, msgID string, header nats.Header, cloudEvent []byte) (stream string, err error) {
	streams, err := b.Streams.Overlapping(ctx, subject)
	if err == nil && len(streams) == 0 {
		b.RefreshTriggers(ctx) // A trigger on the subject may have been saved a moment ago.
		streams, err = b.Streams.Overlapping(ctx, subject)
	}
	if err != nil {
		return "", err
	}
	msg := &nats.Msg{Subject: subject, Data: cloudEvent, Header: nats.Header{}}
	maps.Copy(msg.Header, header)
	chain.Inject(ctx, msg.Header)
	msg.Header.Set("Content-Type", eventContentType)
	msg.Header.Set(jetstream.MsgIDHeader, msgID)
	var holder jetstream.StreamConfig
	if len(streams) > 0 {
		holder = streams[0].Config
	}
	switch {
	case holder.Name != "" && !holder.NoAck:
		_, err = b.Streams.publish(ctx, msg)
	case holder.Name != "" && holder.Retention == jetstream.LimitsPolicy: // Any other may drop it before it is read back.
		err = b.Streams.publishUnacked(ctx, streams[0], msg)
	default:
		err = b.Streams.nc.PublishMsg(msg)
		if err == nil {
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

// publishUnacked confirms a write to a stream that acknowledges nothing, by reading it back.
func (s *Streams) publishUnacked(ctx context.Context, stream *jetstream.StreamInfo, msg *nats.Msg) error {
	mark := rand.Text() // Not the caller's id, since a dropped duplicate would look like a lost message.
	msg.Header.Set(jetstream.MsgIDHeader, mark)
	if err := s.nc.PublishMsg(msg); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	for seen, pause := stream.State.LastSeq, time.Millisecond; ; {
		stored, err := s.Next(ctx, stream.Config.Name, msg.Subject, seen+1)
		switch {
		case err == nil && stored.Header.Get(jetstream.MsgIDHeader) == mark:
			return nil
		case err == nil:
			seen = stored.Seq
		case errors.Is(err, ErrNotFound), transient(err):
			if err := Pause(ctx, pause); err != nil {
				return fmt.Errorf("the stream %s has not stored it, and may be full: %w", stream.Config.Name, err)
			}
			pause = min(2*pause, time.Second/4)
		default:
			return err
		}
	}
}

// RefreshTriggers returns once a runtime has armed every trigger that was saved before the
// call. If none answers within 3 seconds, the triggers stay as they are.
func (b *Bus) RefreshTriggers(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	_, _ = b.Requests.Send(ctx, RefreshTriggersSubject, nil)
}

// Reply emits a run's run.ended on the subject that its trigger named, if it named one. That
// may be a reserved subject, so the run's prompt must have passed [Inbox.Authenticate].
func (b *Bus) Reply(ctx context.Context, cause events.Cause, ended events.Event) error {
	const otherFields = 16 << 10
	if cause.Reply == "" {
		return nil
	}
	raw, err := events.Encode(ended.Data)
	if err != nil {
		return err
	}
	ended.CausationID, ended.Data = cause.EventID, raw
	if len(raw.JSON)+otherFields > int(b.Streams.nc.MaxPayload()) {
		ended.Data = events.Raw{Kind: raw.Kind}
		ended.DataRef, err = b.Blobs.Put(ctx, ended.Ref, raw.JSON)
		if err != nil {
			return err
		}
	}
	body, err := ended.MarshalJSON()
	if err != nil {
		return err
	}
	_, err = b.Emit(ctx, cause.Reply, ended.Run, nil, body)
	if errors.Is(err, ErrUnconfirmed) {
		return nil // Sending it again would confirm no more.
	}
	return err
}
