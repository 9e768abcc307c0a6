package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus/internal/inproc"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/iterate"
	"github.com/keel-agents/keel/internal/naming"
)

// Inbox holds the prompts that wait for their sessions, in [PromptStream]. Each session has
// one subject, whose messages are its prompts in order. A prompt stays until its session has
// passed it, or its run has become a [LongRun], and for a moment longer: only the session's head,
// or the run's log, tells whether a prompt that is here is still queued.
//
// A publisher may leave the session out of the subject, spell it differently, or name a caller in
// the body. A worker then moves the prompt to its session's subject with [Inbox.Route]. Until
// then, a caller's prompt may lie on the subject of the operator's session of that name.
type Inbox struct {
	streams  *Streams
	blobs    *Blobs
	requests *Requests

	index    inboxIndex
	unrouted unroutedIndex
}

// Submit stores a prompt, which must have an id, and returns the run that it will become.
// It is safe to repeat, since a session runs each id once, and it retries transient errors
// for 10 seconds. It may return [ErrFull] or [ErrNoStreams].
func (in *Inbox) Submit(ctx context.Context, agent string, p events.Prompt) (events.Ref, error) {
	return in.submit(ctx, agent, p, nil)
}

// SubmitTriggered is [Inbox.Submit] for a trigger. It signs a prompt that names a reply
// subject, which takes a worker's permissions.
func (in *Inbox) SubmitTriggered(ctx context.Context, agent string, p events.Prompt) (events.Ref, error) {
	if !namesReply(p) {
		return in.submit(ctx, agent, p, nil)
	}
	key, err := in.signingKey(ctx)
	if err != nil {
		return events.Ref{}, err
	}
	return in.submit(ctx, agent, p, key.Data)
}

func (in *Inbox) submit(ctx context.Context, agent string, p events.Prompt, signingKey []byte) (events.Ref, error) {
	body, err := json.Marshal(p)
	if err != nil {
		return events.Ref{}, fmt.Errorf("encode the prompt: %w", err)
	}
	ref := p.Ref(agent)
	var msgID string
	if p.Trigger != nil {
		// A repeat of its event is dropped here, even if it names another session of the same owner.
		msgID = naming.Digest(agent, p.ID)
		if ref.Owner != (events.Owner{}) {
			msgID = naming.Digest(agent, p.ID, ref.Tenant, ref.User)
		}
	} else {
		p.Trigger = causeAfter(chain.From(ctx))
	}
	return ref, in.enqueue(ctx, Queued{Prompt: p, Ref: ref, body: body, signingKey: signingKey}, msgID)
}

// enqueue stores a prompt on its session's subject, and retries through an election.
func (in *Inbox) enqueue(ctx context.Context, q Queued, msgID string) error {
	msg := q.inboxMsg(int(in.streams.nc.MaxPayload()))
	if msgID != "" {
		msg.Header.Set(jetstream.MsgIDHeader, msgID)
	}
	w := inproc.Write{Key: q.Ref.Run, Msgs: []*nats.Msg{msg}, Singly: func() error {
		_, err := in.streams.publish(ctx, msg)
		return err
	}}
	for pause, giveUp := time.Millisecond, time.Now().Add(2*requestTimeout); ; pause = min(2*pause, time.Second/4) {
		_, err := in.streams.commit(PromptStream, w)
		if err == nil {
			return nil
		}
		if in.isFull(ctx, err) {
			return ErrFull
		}
		if errors.Is(err, jetstream.ErrNoStreamResponse) {
			if _, err := in.streams.Last(ctx, PromptStream, msg.Subject); errors.Is(err, ErrNoStreams) {
				return err
			}
		}
		if !transient(err) || time.Now().After(giveUp) {
			return fmt.Errorf("store the prompt: %w", err)
		}
		if ended := Pause(ctx, pause); ended != nil {
			return fmt.Errorf("store the prompt: %w", err)
		}
	}
}

// isFull reports whether a prompt was not stored for lack of capacity.
func (in *Inbox) isFull(ctx context.Context, err error) bool {
	if errors.Is(err, jetstream.ErrNoStreamResponse) {
		return inboxClosed(ctx, in.streams)
	}
	code := errorCode(err)
	return code == errServerFull || code == errAccountFull
}

// Route moves a prompt that [Queued.NeedsRouting] to its session's subject, after those that
// came before it on its present subject. Any number of workers may do so at once: none moves
// a prompt until the one before it is stored, so the order holds.
func (in *Inbox) Route(ctx context.Context, upTo Queued) error {
	for from := uint64(1); from <= upTo.Seq; {
		msg, err := in.streams.Next(ctx, PromptStream, upTo.subject, from)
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
		if !ReadPrompt(msg).NeedsRouting() {
			continue
		}
		if err := in.routeAlone(ctx, msg); err != nil {
			return err
		}
	}
	return nil
}

// routeAlone moves one prompt, which must be the oldest of its session on its subject.
func (in *Inbox) routeAlone(ctx context.Context, msg Msg) error {
	q := ReadPrompt(msg)
	msgID := fmt.Sprintf("routed-%d-%d", msg.Seq, msg.Time.UnixNano())
	err := in.requeue(ctx, q, msgID)
	if Permanent(err) {
		// It goes without its body. Otherwise it would block its subject for ever.
		q.Refused = "the prompt cannot be moved to its session: " + err.Error()
		err = in.requeue(ctx, q, msgID+"-refused")
	}
	if err != nil {
		return err
	}
	return in.Remove(ctx, q.Seq)
}

// requeue is enqueue for a prompt that was accepted before, which even a full store must keep.
func (in *Inbox) requeue(ctx context.Context, q Queued, msgID string) error {
	if err := in.enqueue(ctx, q, msgID); !errors.Is(err, ErrFull) {
		return err
	}
	msg := q.inboxMsg(int(in.streams.nc.MaxPayload()))
	msg.Subject = bypassPrefix + strings.TrimPrefix(msg.Subject, promptPrefix)
	if _, err := in.streams.publish(ctx, msg, jetstream.WithMsgID(msgID)); err != nil {
		return ErrFull
	}
	return nil
}

// Await returns once the inbox's leader has stored a delivered prompt, or [ErrBehind]. Until
// then, a read would find the inbox empty.
func (in *Inbox) Await(ctx context.Context, seq uint64) error {
	if in.streams.embedded != nil {
		return nil
	}
	return in.streams.AwaitLeader(ctx, PromptStream, seq)
}

// Next returns the oldest prompt in the inbox of ref's session, or [ErrNotFound].
func (in *Inbox) Next(ctx context.Context, ref events.Ref) (Queued, error) {
	return in.NextAfter(ctx, ref, 0)
}

// NextAfter is [Inbox.Next] for the prompts after a sequence.
func (in *Inbox) NextAfter(ctx context.Context, ref events.Ref, after uint64) (Queued, error) {
	for from := after + 1; ; {
		msg, err := in.streams.Next(ctx, PromptStream, inboxSubject(ref), from)
		if err != nil {
			return Queued{}, err
		}
		if q := ReadPrompt(msg); !q.NeedsRouting() {
			return q, nil
		}
		from = msg.Seq + 1
	}
}

// At returns the prompt at a sequence, or [ErrNotFound].
func (in *Inbox) At(ctx context.Context, seq uint64) (Queued, error) {
	msg, err := in.streams.get(ctx, PromptStream, getRequest{Seq: seq})
	if err != nil {
		return Queued{}, err
	}
	return ReadPrompt(msg), nil
}

// OfSession yields the prompts in the inbox of ref's session after a sequence, oldest first.
func (in *Inbox) OfSession(ctx context.Context, ref events.Ref, after uint64) iter.Seq2[Queued, error] {
	return func(yield func(Queued, error) bool) {
		for msg, err := range in.streams.Walk(ctx, PromptStream, inboxSubject(ref), after) {
			q := ReadPrompt(msg)
			if err == nil && q.NeedsRouting() {
				continue
			}
			if !yield(q, err) {
				return
			}
		}
	}
}

// List yields the prompts of an agent, or of all agents if that is "", from the sequence
// first on. They come oldest first, and include some whose run is under way or has just ended.
func (in *Inbox) List(ctx context.Context, agent string, first uint64) iter.Seq2[Queued, error] {
	return iterate.Over(func(emit func(Queued) error) error {
		// Not Walk, which fixes its end first: a prompt that is routed meanwhile moves past that.
		for from := max(first, 1); ; {
			msg, err := in.streams.Next(ctx, PromptStream, promptPrefix+">", from)
			if err != nil {
				return ignoreNotFound(err)
			}
			from = msg.Seq + 1
			q := ReadPrompt(msg)
			if agent != "" && q.Ref.Agent != agent {
				continue
			}
			if err := emit(q); err != nil {
				return err
			}
		}
	})
}

// Scan is [Inbox.List] for all agents, at a fraction of the cost for a long read. On a cluster it
// may yield a prompt that was removed a moment ago.
func (in *Inbox) Scan(ctx context.Context) iter.Seq2[Queued, error] {
	return func(yield func(Queued, error) bool) {
		for msg, err := range in.streams.Scan(ctx, PromptStream, ">", 0) {
			if !yield(ReadPrompt(msg), err) {
				return
			}
		}
	}
}

// Newest yields the prompts of an agent's session, newest first. An empty name matches all.
// It begins at about the time from, or with the newest if that is zero.
func (in *Inbox) Newest(ctx context.Context, agent, session string, from time.Time) iter.Seq2[Queued, error] {
	filter := promptPrefix + ">"
	if session != "" {
		filter = promptPrefix + naming.Token(agent) + "." + naming.Token(session)
	}
	return func(yield func(Queued, error) bool) {
		for msg, err := range in.streams.WalkBack(ctx, PromptStream, filter, from) {
			q := ReadPrompt(msg)
			if err == nil && agent != "" && q.Ref.Agent != agent {
				continue
			}
			if !yield(q, err) {
				return
			}
		}
	}
}

// Overflows reports whether a stored prompt may have limit or more prompts before it in its session.
func (in *Inbox) Overflows(ctx context.Context, q Queued, limit uint64) (bool, error) {
	oldest, err := in.streams.Next(ctx, PromptStream, q.subject, 1)
	if err != nil {
		return false, ignoreNotFound(err)
	}
	if q.Seq < oldest.Seq+limit {
		return false, nil // Too few sequences lie between, so there is no need to count.
	}
	info, err := in.streams.call(ctx, "STREAM.INFO."+PromptStream, fmt.Appendf(nil, `{"subjects_filter":%q}`, q.subject))
	return info.State.Subjects[q.subject] > limit, err
}

// LastSequence returns the sequence of the latest prompt that was ever stored, or [ErrNoStreams].
func (in *Inbox) LastSequence(ctx context.Context) (uint64, error) {
	inbox, err := in.streams.Info(ctx, PromptStream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return 0, ErrNoStreams
	}
	if err != nil {
		return 0, err
	}
	return inbox.State.LastSeq, nil
}

// Remove deletes a prompt, if it is still there. The server takes that as the
// acknowledgement of its delivery, so what follows from it must be stored first.
func (in *Inbox) Remove(ctx context.Context, seq uint64) error {
	if err := in.streams.delete(ctx, PromptStream, seq); err != nil {
		return fmt.Errorf("remove prompt %d: %w", seq, err)
	}
	return nil
}

// PurgeUpTo removes all prompts up to and including a sequence, with a few flushes however many
// they are. For the sequence 0 it does nothing.
func (in *Inbox) PurgeUpTo(ctx context.Context, seq uint64) error {
	if seq == 0 {
		return nil
	}
	return in.streams.trim(ctx, PromptStream, seq+1)
}

// EraseUpTo removes the prompts of ref's session up to and including a sequence, oldest first.
func (in *Inbox) EraseUpTo(ctx context.Context, ref events.Ref, seq uint64) error {
	// Not a purge, which would take a caller's prompt that has yet to be routed.
	for q, err := range in.OfSession(ctx, ref, 0) {
		if err != nil || q.Seq > seq {
			return err
		}
		if err := in.Remove(ctx, q.Seq); err != nil {
			return err
		}
	}
	return nil
}
