package bus

import (
	"context"
	"errors"
	"hash/crc32"
	"strings"
	"sync"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// hear has every worker handle every request, under an id that they all agree on,
// so that the store can drop the copies. In a queue group, a frozen worker would
// swallow its share.
func (b *Bus) hear(subject string, handle func(msg *nats.Msg, id string)) ([]*nats.Subscription, error) {
	requests, err := b.nc.Subscribe(subject, func(msg *nats.Msg) {
		if msg.Reply != "" {
			handle(msg, naming.Digest(msg.Subject, msg.Reply, string(msg.Data)))
		}
	})
	if err != nil {
		return nil, err
	}
	// Without a reply subject, nothing tells a copy from a second request: one worker takes it.
	publishes, err := b.nc.QueueSubscribe(subject, "keel", func(msg *nats.Msg) {
		if msg.Reply == "" {
			handle(msg, naming.Digest(nats.NewInbox()))
		}
	})
	return []*nats.Subscription{requests, publishes}, err
}

// ServeAsks stores each request on keel.ask as a prompt that carries its reply
// subject, and tells failed of any that it cannot store. Sessions do not wait for
// each other, so their prompts can share a flush. Those in hand count in storing.
func (b *Bus) ServeAsks(ctx context.Context, storing *sync.WaitGroup, failed func(error)) ([]*nats.Subscription, error) {
	var lanes [4096]sync.Mutex
	return b.hear(askPrefix+">", func(ask *nats.Msg, id string) {
		subject := promptPrefix + strings.TrimPrefix(ask.Subject, askPrefix)
		q := readPrompt(Msg{Subject: subject, Header: ask.Header, Data: ask.Data}, id)
		q.Reply = ask.Reply
		lane := &lanes[crc32.ChecksumIEEE([]byte(q.Ref.Session))%uint32(len(lanes))]
		lane.Lock() // Here, so that a session's asks keep their order.
		storing.Go(func() {
			defer lane.Unlock()
			if err := b.enqueue(ctx, q, "ask-"+id); err != nil {
				failed(err)
				ended := events.RunEnded{Status: events.StatusError, Error: &events.Error{Source: events.SourceEngine, Message: err.Error()}}
				_ = b.Answer(ctx, ask.Reply, q.Ref, ended) // The last resort has none of its own.
			}
		})
	})
}

// Answer replies to an ask. With no reply subject it does nothing.
func (b *Bus) Answer(ctx context.Context, reply string, ref events.Ref, ended events.RunEnded) error {
	if reply == "" {
		return nil
	}
	answer := events.Answer{Run: ref.Run, Session: ref.Session, RunEnded: ended}
	raw, err := events.Encode(answer)
	if err == nil && len(raw.JSON) > int(b.nc.MaxPayload()) {
		answer.Output, answer.Result = "", nil
		if answer.DataRef, err = b.PutBlob(ctx, ref, raw.JSON); err == nil {
			raw, err = events.Encode(answer)
		}
	}
	if err != nil {
		return err
	}
	if err := b.nc.Publish(reply, raw.JSON); !errors.Is(err, nats.ErrBadSubject) {
		return err
	}
	return nil // Nobody can be listening on it.
}

// Reply sends run.ended to the subject that the run's trigger named, if it named one.
func (b *Bus) Reply(ctx context.Context, cause events.Cause, ended events.Event) error {
	const otherFields = 16 << 10
	if cause.Reply == "" {
		return nil
	}
	raw, err := events.Encode(ended.Data)
	if ended.CausationID, ended.Data = cause.EventID, raw; err == nil && len(raw.JSON)+otherFields > int(b.nc.MaxPayload()) {
		ended.Data = events.Raw{Kind: raw.Kind}
		ended.DataRef, err = b.PutBlob(ctx, ended.Ref, raw.JSON)
	}
	if err != nil {
		return err
	}
	body, err := ended.MarshalJSON()
	if err == nil {
		_, err = b.Emit(ctx, cause.Reply, ended.Run, nil, body)
	}
	if errors.Is(err, ErrUnconfirmed) {
		return nil // Sending it again would confirm no more.
	}
	return err
}
