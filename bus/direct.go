package bus

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// getDirect is [Bus.get] at a fraction of the cost, for a server with no replicas
// that could be behind. A stream that does not allow it gives no answer.
func (b *Bus) getDirect(ctx context.Context, stream string, request []byte) (msg Msg, answered bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	nc := b.nc
	if l := b.lineFor(stream); l != nil {
		nc = l.nc
	}
	reply, err := nc.RequestWithContext(ctx, jetstream.DefaultAPIPrefix+"DIRECT.GET."+stream, request)
	if err != nil {
		return Msg{}, !errors.Is(err, nats.ErrNoResponders), fmt.Errorf("read %s: %w", stream, err)
	}
	// The server's headers follow the message's own, which may have the same names.
	take := func(name string) string {
		values := reply.Header[name]
		if len(values) == 0 {
			return ""
		}
		if reply.Header[name] = values[:len(values)-1]; len(values) == 1 {
			delete(reply.Header, name)
		}
		return values[len(values)-1]
	}
	if take(jetstream.StreamHeader) != stream {
		return Msg{}, len(reply.Data) == 0 && reply.Header.Get("Status") == "404", ErrNotFound
	}
	msg = Msg{Subject: take(jetstream.SubjectHeader), Header: reply.Header, Data: reply.Data}
	seq, seqErr := strconv.ParseUint(take(jetstream.SequenceHeader), 10, 64)
	stored, timeErr := time.Parse(time.RFC3339Nano, take(jetstream.TimeStampHeaer))
	msg.Seq, msg.Time = seq, stored
	return msg, seqErr == nil && timeErr == nil, nil
}
