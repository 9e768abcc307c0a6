package bus

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"
)

// Overflows reports whether a stored prompt may have as many as limit before it in its session's inbox.
func (in Inbox) Overflows(ctx context.Context, q Queued, limit uint64) (bool, error) {
	oldest, err := in.bus.next(ctx, promptStream, q.subject, 1)
	if errors.Is(err, ErrNotFound) || err == nil && q.Seq < oldest.Seq+limit {
		return false, nil
	} else if err != nil {
		return false, err
	}
	info, err := exchange[jetstream.StreamInfo](ctx, in.bus, jetstream.DefaultAPIPrefix+"STREAM.INFO."+promptStream,
		fmt.Appendf(nil, `{"subjects_filter":%q}`, q.subject), requestTimeout)
	return info.State.Subjects[q.subject] > limit, err
}
