package bus

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// RestoreMark is an empty stream that exists while the others are being restored.
const RestoreMark = "KEEL_RESTORE"

// ErrRestoring means that a store is only partly restored.
var ErrRestoring = errors.New("a restore of this store has not finished; wait for it, or run kctl restore again")

// Restoring reports whether a restore has begun and not finished.
func (st Store) Restoring(ctx context.Context) (bool, error) {
	_, err := st.bus.js.Stream(ctx, RestoreMark)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return false, nil
	}
	return err == nil, err
}

// LastSequence returns the sequence of the latest prompt that was ever stored.
func (in Inbox) LastSequence(ctx context.Context) (uint64, error) {
	inbox, err := in.bus.js.Stream(ctx, promptStream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return 0, ErrNoStreams
	}
	if err != nil {
		return 0, err
	}
	return inbox.CachedInfo().State.LastSeq, nil
}

// SkipTo uses up the inbox's sequences to a given one, so that no new prompt
// is taken for one that a session or a run already names. No worker may be running.
func (in Inbox) SkipTo(ctx context.Context, upTo uint64) error {
	const filler = promptPrefix + "=skipped"
	inbox, err := in.bus.js.Stream(ctx, promptStream)
	if err != nil {
		return err
	}
	for last := inbox.CachedInfo().State.LastSeq; last < upTo; {
		ack, err := in.bus.publish(ctx, &nats.Msg{Subject: filler})
		if err != nil {
			return fmt.Errorf("skip the sequences of lost prompts: %w", err)
		}
		last = ack.Sequence
	}
	return inbox.Purge(ctx, jetstream.WithPurgeSubject(filler))
}
