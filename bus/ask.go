package bus

import (
	"context"
	"errors"
	"strings"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/events"
)

// ServeAsks stores each request on keel.ask as a prompt that carries its reply
// subject, and tells failed of any that it cannot store. A session's asks keep their
// order. Sessions do not wait for each other, so their prompts can share a flush.
func (in Inbox) ServeAsks(ctx context.Context, failed func(error)) ([]*nats.Subscription, error) {
	return in.bus.hear(askPrefix+">", func(ask *nats.Msg, id string) (string, func()) {
		subject := promptPrefix + strings.TrimPrefix(ask.Subject, askPrefix)
		q := readPrompt(Msg{Subject: subject, Header: ask.Header, Data: ask.Data}, id)
		q.Reply = ask.Reply
		return inboxSubject(q.Ref), func() {
			if err := in.enqueue(ctx, q, "ask-"+id); err != nil {
				failed(err)
				ended := events.RunEnded{Status: events.StatusError, Error: &events.Error{Source: events.SourceEngine, Message: err.Error()}}
				_ = in.Answer(ctx, q.Reply, q.Ref, ended) // The last resort has none of its own.
			}
		}
	})
}

// Answer replies to an ask. With no reply subject, or a reserved one, it sends nothing.
func (in Inbox) Answer(ctx context.Context, reply string, ref events.Ref, ended events.RunEnded) error {
	if reply == "" {
		return nil
	}
	answer := events.Answer{Run: ref.Run, Session: ref.Session, RunEnded: ended}
	raw, err := events.Encode(answer)
	if err == nil && len(raw.JSON) > int(in.bus.nc.MaxPayload()) {
		answer.Output, answer.Result = "", nil
		if answer.DataRef, err = in.bus.Blobs.Put(ctx, ref, raw.JSON); err == nil {
			raw, err = events.Encode(answer)
		}
	}
	if err != nil {
		return err
	}
	return in.bus.respond(ctx, &nats.Msg{Subject: reply, Data: raw.JSON})
}

// Reply sends run.ended to the subject that the run's trigger named, if it named one.
// That may be a reserved one, so the prompt must have passed [Inbox.Authenticate].
func (in Inbox) Reply(ctx context.Context, cause events.Cause, ended events.Event) error {
	const otherFields = 16 << 10
	if cause.Reply == "" {
		return nil
	}
	raw, err := events.Encode(ended.Data)
	if ended.CausationID, ended.Data = cause.EventID, raw; err == nil && len(raw.JSON)+otherFields > int(in.bus.nc.MaxPayload()) {
		ended.Data = events.Raw{Kind: raw.Kind}
		ended.DataRef, err = in.bus.Blobs.Put(ctx, ended.Ref, raw.JSON)
	}
	if err != nil {
		return err
	}
	body, err := ended.MarshalJSON()
	if err == nil {
		_, err = in.bus.Emit(ctx, cause.Reply, ended.Run, nil, body)
	}
	if errors.Is(err, ErrUnconfirmed) {
		return nil // Sending it again would confirm no more.
	}
	return err
}
