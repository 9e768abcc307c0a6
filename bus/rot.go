package bus

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
)

// coverRot follows a first write that lost to a message which nobody can read. When
// a subject's last message fails its checksum, the server tells readers that there is
// none and writers that there is one, for ever. So it puts one after it that readers
// get, and know to be damaged.
func (b *Bus) coverRot(ctx context.Context, lost *nats.Msg, filter string, conflict error) {
	var seq uint64
	if refusal, ok := errors.AsType[*jetstream.APIError](conflict); ok {
		_, _ = fmt.Sscanf(refusal.Description, "wrong last sequence: %d", &seq)
	}
	stream, subject := "", lost.Subject
	if rest, ok := strings.CutPrefix(subject, "$KV."); ok {
		bucket, _, _ := strings.Cut(rest, ".")
		stream = "KV_" + bucket
	} else if strings.HasPrefix(subject, logPrefix) {
		stream, subject = runStream, logSubject(events.Event{Ref: RefOfLogged(Msg{Subject: subject}), Data: events.LogDamaged{}})
	}
	missing := func() bool {
		_, err := b.get(ctx, stream, getRequest{Seq: seq})
		return errors.Is(err, ErrNotFound)
	}
	if seq == 0 || stream == "" || !missing() || b.awaitLeader(ctx, stream, seq) != nil || !missing() {
		return
	}
	// It may only have been replaced or erased meanwhile, and then this guard fails.
	cover := &nats.Msg{Subject: subject, Header: nats.Header{"Content-Type": {eventContentType}}, Data: []byte("a stored message failed its checksum")}
	_, _ = b.PublishGuarded(ctx, cover, filter, seq)
}
