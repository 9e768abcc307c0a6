package bus

import (
	"context"
	"crypto/rand"
	"slices"

	"github.com/nats-io/nats.go"
)

// privatePrefix begins reply subjects that only a worker's NATS user may subscribe to.
const privatePrefix = "keel.private."

// isPrivate reports whether a stream holds credentials. Any other is read with the answer on an
// inbox, which a viewer who may subscribe to _INBOX.> overhears.
func isPrivate(stream string) bool {
	return slices.Contains([]string{KeyStream, "KV_KEEL_MCP", "KV_KEEL_LOGINS"}, stream)
}

// InboxFor returns a new subject on which to receive a stream's contents, which only workers can
// overhear if the stream holds credentials.
func InboxFor(nc *nats.Conn, stream string) string {
	if isPrivate(stream) {
		return privatePrefix + rand.Text()
	}
	return nc.NewInbox()
}

// requestPrivately is [nats.Conn.RequestWithContext], with the answer under [privatePrefix].
func (s *Streams) requestPrivately(ctx context.Context, subject string, body []byte) (*nats.Msg, error) {
	sub, err := s.nc.SubscribeSync(privatePrefix + rand.Text())
	if err != nil {
		return nil, err
	}
	defer func() { _ = sub.Unsubscribe() }() // It fails only if the connection is gone.
	if err := s.nc.PublishRequest(subject, sub.Subject, body); err != nil {
		return nil, err
	}
	return sub.NextMsgWithContext(ctx)
}
