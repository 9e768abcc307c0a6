package bus

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// A trigger's reply may go to subjects that are closed to other answers, and it
// travels in a header that any publisher can write. So the trigger signs it, with
// a key in a stream that only workers may read.

const (
	// KeyStream holds the key, which the first runtime on a store makes.
	KeyStream  = "KEEL_KEYS"
	keySubject = "keel.key.reply"
)

// provisionKey makes the signing key, unless there is one.
func (b *Bus) provisionKey(ctx context.Context, replicas int) error {
	err := b.Store.EnsureStream(ctx, jetstream.StreamConfig{
		Name:        KeyStream,
		Description: "The key that signs a trigger's reply subject",
		Subjects:    []string{keySubject},
		Replicas:    replicas,
	})
	if err != nil {
		return err
	}
	_, err = b.Last(ctx, KeyStream, keySubject)
	if errors.Is(err, ErrNotFound) {
		_, err = b.PublishGuarded(ctx, &nats.Msg{Subject: keySubject, Data: []byte(rand.Text())}, keySubject, 0)
	}
	if err != nil && !errors.Is(err, ErrConflict) {
		return fmt.Errorf("store the signing key: %w", err)
	}
	return nil
}

func (b *Bus) signingKey(ctx context.Context) (Msg, error) {
	key, err := b.Last(ctx, KeyStream, keySubject)
	if errors.Is(err, ErrNotFound) || errors.Is(err, ErrNoStreams) {
		return Msg{}, fmt.Errorf("the signing key is missing from the stream %s; restart a runtime, which makes one", KeyStream)
	}
	return key, err
}

// sign covers the run and the body too, so that a signature which a viewer has read fits no other prompt.
func (q Queued) sign(key, body []byte) string {
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte(naming.Digest(q.Ref.Run, q.Prompt.Trigger.Reply)))
	mac.Write(body)
	return hex.EncodeToString(mac.Sum(nil))
}

func namesReply(p events.Prompt) bool { return p.Trigger != nil && p.Trigger.Reply != "" }

// Authenticate returns a stored prompt as it may run. One that names a reply subject
// which its sender may not use loses that, and is refused, so that its run says why.
func (in Inbox) Authenticate(ctx context.Context, q Queued) (Queued, error) {
	switch err := in.bus.checkReply(ctx, q.Reply); {
	case errors.Is(err, ErrReservedReply):
		q.Reply, q.Refused = "", err.Error()
	case err != nil:
		return q, err
	}
	if !namesReply(q.Prompt) {
		return q, nil
	}
	key, err := in.bus.signingKey(ctx)
	if err != nil {
		return q, err
	}
	// A prompt that is older than the key could not be signed with it.
	if q.Time.Before(key.Time) || hmac.Equal([]byte(q.signature), []byte(q.sign(key.Data, q.body))) {
		return q, nil
	}
	q.Prompt.Trigger = nil
	q.Refused = "the prompt names a trigger's reply subject, and no trigger sent it; to get an answer, make a request on keel.ask"
	return q, nil
}
