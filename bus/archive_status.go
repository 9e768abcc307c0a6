package bus

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// ArchiveStatus is how large the archive is, and how far sealing has got.
type ArchiveStatus struct {
	// Volumes, Records and Bytes are the archive's size, for one replica.
	Volumes        int
	Records, Bytes uint64
	// Logged counts the messages in [RunStream]. About Unsealed of them are not in the archive yet,
	// and the rest wait to be trimmed.
	Logged, Unsealed uint64
	// UnsealedAge is that of the oldest message that is not in the archive, or 0 if there is none.
	UnsealedAge time.Duration
	// Holders is what [Archive.Holders] returns.
	Holders []*jetstream.ConsumerInfo
}

// Status reads no records, so its cost does not grow with the archive.
func (a *Archive) Status(ctx context.Context) (status ArchiveStatus, _ error) {
	done, err := a.checkpoint(ctx)
	if err != nil {
		return status, err
	}
	log, err := a.streams.Info(ctx, RunStream)
	if err != nil {
		return status, fmt.Errorf("look at the stream %s: %w", RunStream, err)
	}
	status.Logged, status.Unsealed = log.State.Msgs, done.unsealed(log)
	oldest, err := a.streams.Next(ctx, RunStream, ">", done.Streams[RunStream].UpTo+1)
	if err == nil {
		status.UnsealedAge = max(log.TimeStamp.Sub(oldest.Time), 0)
	} else if !errors.Is(err, ErrNotFound) {
		return status, err
	}
	volumes, err := a.Volumes(ctx)
	if err != nil {
		return status, err
	}
	for _, name := range volumes {
		info, err := a.streams.Info(ctx, name)
		if errors.Is(err, jetstream.ErrStreamNotFound) { // It was empty.
			continue
		}
		if err != nil {
			return status, fmt.Errorf("look at the stream %s: %w", name, err)
		}
		status.Volumes, status.Records, status.Bytes = status.Volumes+1, status.Records+info.State.Msgs, status.Bytes+info.State.Bytes
	}
	status.Holders, err = a.Holders(ctx)
	return status, err
}
