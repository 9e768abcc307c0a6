package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/naming"
)

// Submit stores a prompt, which must have an id, in its session's inbox.
func (in Inbox) Submit(ctx context.Context, agent string, p events.Prompt) (events.Ref, error) {
	return in.submit(ctx, agent, p, nil)
}

// SubmitTriggered is [Inbox.Submit] for a trigger, whose prompt alone may name a reply subject.
func (in Inbox) SubmitTriggered(ctx context.Context, agent string, p events.Prompt) (events.Ref, error) {
	if !namesReply(p) {
		return in.submit(ctx, agent, p, nil)
	}
	key, err := in.bus.signingKey(ctx)
	if err != nil {
		return events.Ref{}, err
	}
	return in.submit(ctx, agent, p, key.Data)
}

func (in Inbox) submit(ctx context.Context, agent string, p events.Prompt, signingKey []byte) (events.Ref, error) {
	body, err := json.Marshal(p)
	if err != nil {
		return events.Ref{}, fmt.Errorf("encode the prompt: %w", err)
	}
	ref := events.RefOf(agent, p.Session, p.ID)
	var msgID string
	if p.Trigger != nil {
		msgID = naming.Digest(agent, p.ID) // A repeat of its event is dropped here, even if it names another session.
	} else {
		p.Trigger = causeAfter(chain.From(ctx))
	}
	return ref, in.enqueue(ctx, Queued{Prompt: p, Ref: ref, body: body, signingKey: signingKey}, msgID)
}

// enqueue stores a prompt on its session's subject. It tries again through a
// change of leader, which is safe because a session runs each id once.
func (in Inbox) enqueue(ctx context.Context, q Queued, msgID string) error {
	msg := q.inboxMsg(int(in.bus.nc.MaxPayload()))
	if msgID != "" {
		msg.Header.Set(jetstream.MsgIDHeader, msgID)
	}
	alone := func() error {
		_, err := in.bus.publish(ctx, msg)
		return err
	}
	for pause, giveUp := time.Millisecond, time.Now().Add(2*requestTimeout); ; pause = min(2*pause, time.Second/4) {
		err := in.bus.store(promptStream, &write{key: q.Ref.Run, msgs: []*nats.Msg{msg}, alone: alone})
		if err == nil {
			return nil
		}
		if in.bus.isFull(ctx, err) {
			return ErrFull
		}
		if errors.Is(err, jetstream.ErrNoStreamResponse) {
			if _, err := in.bus.Last(ctx, promptStream, msg.Subject); errors.Is(err, ErrNoStreams) {
				return err
			}
		}
		if !passing(err) || time.Now().After(giveUp) || Pause(ctx, pause) != nil {
			return fmt.Errorf("store the prompt: %w", err)
		}
	}
}

// Route moves a misplaced prompt to its session's subject, and first those that
// came before it on its own. Any number of workers may do so at once: none moves
// a prompt until the one before it is stored, so the order holds.
func (in Inbox) Route(ctx context.Context, upTo Queued) error {
	for from := uint64(1); from <= upTo.Seq; {
		msg, err := in.bus.next(ctx, promptStream, upTo.subject, from)
		if errors.Is(err, ErrNotFound) || msg.Seq > upTo.Seq {
			return nil
		}
		if err != nil {
			return err
		}
		from = msg.Seq + 1
		if msg.Subject != upTo.subject {
			continue // The publisher's subject has a wildcard in it, and matches others.
		}
		q := ReadPrompt(msg)
		msgID := fmt.Sprintf("routed-%d-%d", msg.Seq, msg.Time.UnixNano())
		err = in.bus.requeue(ctx, q, msgID)
		if Permanent(err) {
			// It goes without its body. Otherwise it would block its subject for ever.
			q.Refused = "the prompt cannot be moved to its session: " + err.Error()
			err = in.bus.requeue(ctx, q, msgID+"-refused")
		}
		if err != nil {
			return err
		}
		if err := in.Remove(ctx, q.Seq); err != nil {
			return err
		}
	}
	return nil
}

// Await returns once the inbox's leader has stored a delivered prompt. Until
// then, a read would find the inbox empty.
func (in Inbox) Await(ctx context.Context, seq uint64) error {
	if in.bus.local != nil {
		return nil
	}
	return in.bus.awaitLeader(ctx, promptStream, seq)
}

// Next returns the oldest prompt in the inbox of ref's session, or [ErrNotFound].
func (in Inbox) Next(ctx context.Context, ref events.Ref) (Queued, error) {
	msg, err := in.bus.next(ctx, promptStream, inboxSubject(ref), 1)
	if err != nil {
		return Queued{}, err
	}
	return ReadPrompt(msg), nil
}

// OfSession yields the prompts in the inbox of ref's session after a sequence, oldest first.
func (in Inbox) OfSession(ctx context.Context, ref events.Ref, after uint64) iter.Seq2[Queued, error] {
	return func(yield func(Queued, error) bool) {
		for msg, err := range in.bus.Walk(ctx, promptStream, inboxSubject(ref), after) {
			if !yield(ReadPrompt(msg), err) {
				return
			}
		}
	}
}

// Remove deletes a prompt, if it is still there. The server takes that as the
// acknowledgement of its delivery, so what follows from it must be stored first.
func (in Inbox) Remove(ctx context.Context, seq uint64) error {
	resp, err := in.bus.call(ctx, "STREAM.MSG.DELETE."+promptStream, fmt.Appendf(nil, `{"seq":%d,"no_erase":true}`, seq))
	if err == nil && resp.Error != nil {
		// The server has several ways to say that another worker came first.
		if _, err = in.bus.get(ctx, promptStream, getRequest{Seq: seq}); err == nil {
			err = resp.Error
		}
	}
	if err != nil && !errors.Is(err, ErrNotFound) {
		return fmt.Errorf("remove prompt %d: %w", seq, err)
	}
	return nil
}

// List yields the stored prompts of an agent, or of all agents, oldest first.
// They include those whose run is under way.
func (in Inbox) List(ctx context.Context, agent string) iter.Seq2[Queued, error] {
	return in.ListFrom(ctx, agent, 1)
}

// ListFrom is [Inbox.List] from a sequence on.
func (in Inbox) ListFrom(ctx context.Context, agent string, first uint64) iter.Seq2[Queued, error] {
	filter := promptPrefix + ">"
	return func(yield func(Queued, error) bool) {
		// Not Walk: a prompt that is routed meanwhile must be met at its new place.
		for from := max(first, 1); ; {
			msg, err := in.bus.next(ctx, promptStream, filter, from)
			if err != nil {
				if !errors.Is(err, ErrNotFound) {
					yield(Queued{}, err)
				}
				return
			}
			from = msg.Seq + 1
			if q := ReadPrompt(msg); (agent == "" || q.Ref.Agent == agent) && !yield(q, nil) {
				return
			}
		}
	}
}

// Newest yields the stored prompts of an agent's session, newest first.
// Empty names match all, and a zero time is now.
func (in Inbox) Newest(ctx context.Context, agent, session string, from time.Time) iter.Seq2[Queued, error] {
	filter := promptPrefix + ">"
	if session != "" {
		filter = promptPrefix + Token(agent) + "." + Token(session)
	}
	return func(yield func(Queued, error) bool) {
		for msg, err := range in.bus.walkBackFrom(ctx, promptStream, filter, from) {
			if q := ReadPrompt(msg); (err != nil || agent == "" || q.Ref.Agent == agent) && !yield(q, err) {
				return
			}
		}
	}
}
