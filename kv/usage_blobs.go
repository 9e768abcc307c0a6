package kv

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strconv"
	"strings"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// A large checkpoint or page is stored in a blob, which is named for its key and for the revision that
// it was to replace. Once the key has moved past that revision, no write can name the blob any more.
// So it can be removed unless it is the current value's, whoever else is folding.

// usageBlobs owns those blobs. It is no agent's session.
var usageBlobs = events.Ref{Session: string(usage)}

// swapUsage is [swap] for the checkpoint or a page.
func swapUsage[T any](ctx context.Context, s *Store, name string, value T, revision uint64) error {
	owner := usageBlobs
	owner.Run = fmt.Sprint(name, "@", revision)
	_, err := swap(ctx, s, key{bucket: usage, name: name, owner: owner}, value, revision)
	return err
}

// TidyUsage removes the blobs of replaced values, unless a backup is under way. It does no I/O
// unless this Store has read a value that has a blob, as its next fold does after writing one.
func (s *Store) TidyUsage(ctx context.Context) error {
	if !s.readUsageBlob.Load() {
		return nil
	}
	replaced, err := s.replacedUsageBlobs(ctx)
	if err != nil {
		return err
	}
	// A backup may have copied a value, and not yet its blob.
	if held, err := s.bus.Archive.IsHeld(ctx); held || err != nil {
		return err
	}
	s.readUsageBlob.Store(false)
	return s.bus.Blobs.Remove(ctx, replaced)
}

func (s *Store) replacedUsageBlobs(ctx context.Context) (replaced []string, _ error) {
	blobs, err := s.bus.Blobs.List(ctx, usageBlobs)
	if err != nil {
		return nil, err
	}
	for _, blob := range blobs {
		name, follows, _ := strings.Cut(path.Base(path.Dir(blob)), "@")
		current, err := s.bus.Streams.Last(ctx, usage.stream(), usage.subject(name))
		if err != nil && !errors.Is(err, bus.ErrNotFound) {
			return nil, err
		}
		var env envelope
		_ = unmarshal(current.Data, &env) // A value that is missing or corrupt names no blob.
		if follows != strconv.FormatUint(current.Seq, 10) && !strings.HasSuffix(env.Ref, blob) {
			replaced = append(replaced, blob)
		}
	}
	return replaced, nil
}

// decodeSuccessor is for a value of usage whose blob is gone. It returns the value that has replaced
// it, and reports corruption only if none has. A write that follows the older revision still fails.
func decodeSuccessor[T any](ctx context.Context, s *Store, msg bus.Msg, gone error) (value T, _ error) {
	current, err := s.bus.Streams.Last(ctx, usage.stream(), msg.Subject)
	if err != nil {
		return value, err
	}
	if current.Seq == msg.Seq {
		return value, s.reportCorrupt(ctx, msg, gone)
	}
	return decode[T](ctx, s, current)
}
