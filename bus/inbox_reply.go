package bus

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// ServeAsks stores each request on keel.ask as a prompt that carries its reply subject. If one
// cannot be stored, it calls failed and answers with the error. A session's asks keep their
// order, and sessions do not wait for each other. End the subscriptions with [Requests.Drain].
func (in *Inbox) ServeAsks(ctx context.Context, failed func(error)) ([]*nats.Subscription, error) {
	return in.requests.serveOnAll(askPrefix+">", func(ask *nats.Msg, id string) (string, func()) {
		subject := promptPrefix + strings.TrimPrefix(ask.Subject, askPrefix)
		q := readPrompt(Msg{Subject: subject, Header: ask.Header, Data: ask.Data}, id)
		q.Reply = ask.Reply
		return inboxSubject(q.Ref), func() {
			if err := in.enqueue(ctx, q, "ask-"+id); err != nil {
				failed(err)
				ended := events.RunEnded{Status: events.StatusError, Error: &events.Error{Source: events.SourceEngine, Message: err.Error()}}
				_ = in.Answer(ctx, q.Reply, q.Ref, ended) // If this fails too, the asker times out.
			}
		}
	})
}

// Answer replies to an ask with how its run ended. An answer that is too large for a message
// refers to [Blobs]. With an empty or reserved reply subject, it sends nothing and returns nil.
func (in *Inbox) Answer(ctx context.Context, reply string, ref events.Ref, ended events.RunEnded) error {
	if reply == "" {
		return nil
	}
	answer := events.Answer{Run: ref.Run, Session: ref.Session, RunEnded: ended}
	raw, err := events.Encode(answer)
	if err == nil && len(raw.JSON) > int(in.streams.nc.MaxPayload()) {
		answer.Output, answer.Result = "", nil
		answer.DataRef, err = in.blobs.Put(ctx, ref, raw.JSON)
		if err == nil {
			raw, err = events.Encode(answer)
		}
	}
	if err != nil {
		return err
	}
	return in.requests.respond(ctx, &nats.Msg{Subject: reply, Data: raw.JSON})
}

// A trigger's reply may go to subjects that are closed to other answers, and that subject
// travels in a header that any publisher can write. So the trigger signs it, with a key in
// [KeyStream], which only workers may read. The same goes for the endpoint that its notify names.

const keySubject = "keel.key.reply"

// Authenticate returns a stored prompt as it may run. If it names a reply subject that its
// sender may not use, it loses that subject and is marked [Queued.Refused], so that its run
// says why. An error means that the check could not be made.
func (in *Inbox) Authenticate(ctx context.Context, q Queued) (Queued, error) {
	err := in.requests.checkReply(ctx, q.Reply)
	switch {
	case errors.Is(err, errReservedReply):
		q.Reply, q.Refused = "", err.Error()
	case err != nil:
		return q, err
	}
	if !namesReply(q.Prompt) {
		return q, nil
	}
	key, err := in.signingKey(ctx)
	if err != nil {
		return q, err
	}
	// A prompt that is older than the key could not be signed with it.
	if q.Time.Before(key.Time) || hmac.Equal([]byte(q.signature), []byte(q.sign(key.Data, q.body))) {
		return q, nil
	}
	q.Prompt.Trigger = nil
	q.Refused = "the prompt names a trigger's reply subject or endpoint, and no trigger sent it; to get an answer, make a request on keel.ask"
	return q, nil
}

func namesReply(p events.Prompt) bool {
	return p.Trigger != nil && (p.Trigger.Reply != "" || p.Trigger.Notify != "")
}

// sign covers the run and the body too, so that a signature which a viewer has read fits no other prompt.
func (q Queued) sign(key, body []byte) string {
	mac := hmac.New(sha256.New, key)
	signed := []string{q.Ref.Run, q.Prompt.Trigger.Reply}
	if endpoint := q.Prompt.Trigger.Notify; endpoint != "" { // Prompts that an earlier version signed have none.
		signed = append(signed, endpoint)
	}
	mac.Write([]byte(naming.Digest(signed...)))
	mac.Write(body)
	return hex.EncodeToString(mac.Sum(nil))
}

func (in *Inbox) signingKey(ctx context.Context) (Msg, error) {
	key, err := in.streams.Last(ctx, KeyStream, keySubject)
	if errors.Is(err, ErrNotFound) || errors.Is(err, ErrNoStreams) {
		return Msg{}, fmt.Errorf("the signing key is missing from the stream %s; restart a runtime, which makes one", KeyStream)
	}
	return key, err
}
