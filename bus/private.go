package bus

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"
)

// privatePrefix begins reply subjects that only a worker's NATS user may subscribe to.
const privatePrefix = "keel.private."

// LastPrivate is [Streams.Last] for a message that holds a credential. An ordinary read is
// answered on an inbox, which a viewer who may subscribe to _INBOX.> overhears. The message
// comes without its headers.
func (s *Streams) LastPrivate(ctx context.Context, stream, subject string) (Msg, error) {
	resp, err := s.callPrivate(ctx, "STREAM.MSG.GET."+stream, fmt.Appendf(nil, `{"last_by_subj":%q}`, subject))
	switch code := errorCode(err); {
	case code == jetstream.JSErrCodeMessageNotFound:
		return Msg{}, ErrNotFound
	case code == jetstream.JSErrCodeStreamNotFound:
		return Msg{}, ErrNoStreams
	case err != nil:
		return Msg{}, fmt.Errorf("read %s: %w", stream, err)
	}
	m := resp.Message
	return Msg{Subject: m.Subject, Seq: m.Seq, Time: m.Time, Data: m.Data}, nil
}

func (s *Streams) callPrivate(ctx context.Context, endpoint string, body []byte) (resp apiResponse, err error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	sub, err := s.nc.SubscribeSync(privatePrefix + rand.Text())
	if err != nil {
		return resp, err
	}
	defer func() { _ = sub.Unsubscribe() }() // It fails only if the connection is gone.
	if err := s.nc.PublishRequest(jetstream.DefaultAPIPrefix+endpoint, sub.Subject, body); err != nil {
		return resp, err
	}
	reply, err := sub.NextMsgWithContext(ctx)
	if err != nil {
		return resp, err
	}
	if err := json.Unmarshal(reply.Data, &resp); err != nil {
		return resp, err
	}
	if resp.Error != nil {
		return resp, resp.Error
	}
	return resp, nil
}
