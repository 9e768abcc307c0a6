package bus

import (
	"cmp"
	"context"
	"errors"
	"math"
	"strconv"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// Trimming takes a guard back to 0. Once a run's events have left the stream, the server would
// accept a second run.started, and cannot tell the next event of a waiting run from a stale one.
// The same goes for a session's head.
//
// So a write with a guard of 0 says in a header which sealed message it follows, if any, and it
// counts only if the archive has none later. Otherwise it is void: readers pass over it, no write
// follows it, and the next writer removes it. A writer asks the archive before it writes, so
// it makes a void message only if it was frozen while that run went on, was sealed and was trimmed.

const followsHeader = "Keel-Follows"

// writeAfter stores msg as the successor of a selection's message at the sequence after, which may
// have been trimmed, or as its first if that is 0. It returns the sequence, or [ErrConflict].
// write must store msg with the guard that it is given.
func (a *Archive) writeAfter(ctx context.Context, sel selection, msg *nats.Msg, after uint64, write func(guard uint64) (uint64, error)) (uint64, error) {
	if after > a.streams.embedded.Sealed().Trimmed(sel.stream) {
		seq, err := write(after)
		if !errors.Is(err, ErrConflict) {
			return seq, err
		}
	}
	if err := a.checkSealed(ctx, sel, msg, after); err != nil {
		return 0, err
	}
	if after > 0 {
		msg.Header.Set(followsHeader, strconv.FormatUint(after, 10))
	}
	seq, err := write(0)
	if errors.Is(err, ErrConflict) {
		if err := a.removeVoid(ctx, sel); err != nil {
			return 0, err
		}
		seq, err = write(0)
	}
	if err != nil {
		return 0, err
	}
	// This process may have been frozen since it asked.
	sealed, err := a.sealedAt(ctx, sel, seq)
	if err != nil || sealed == after || sealed == seq {
		return seq, err
	}
	if err := a.streams.Purge(ctx, sel.stream, sel.filter, seq+1); err != nil {
		return 0, err
	}
	return 0, ErrConflict
}

// checkSealed returns [ErrConflict] unless a selection's newest sealed message is at the sequence
// after, or it has none and that is 0. msg is what is to be written.
func (a *Archive) checkSealed(ctx context.Context, sel selection, msg *nats.Msg, after uint64) error {
	if after == 0 {
		newest, err := a.lookUp(ctx, sel.owner)
		if err != nil || newest.at == 0 {
			return err
		}
	}
	sealed, err := a.sealedAt(ctx, sel, math.MaxUint64)
	switch {
	case err != nil:
		return err
	case sealed != after:
		return ErrConflict
	case after == 0 && sel.stream == RunStream:
		return a.markLost(ctx, sel, msg)
	}
	return nil
}

// markLost keeps a run that is listed, and whose record is lost or corrupt, from starting again
// and repeating its steps. It stores a marker that reads as a damaged log, and returns [ErrConflict].
// It returns nil for a run that was erased: an erasure that is cut at its last step leaves the entry.
func (a *Archive) markLost(ctx context.Context, sel selection, start *nats.Msg) error {
	erased, err := a.runs.wasErased(ctx, runOf(start.Subject))
	if erased || err != nil {
		return err
	}
	_, err = a.streams.PublishGuarded(ctx, corruptionMarker(damagedLogSubject(start.Subject)), sel.filter, 0)
	return cmp.Or(err, ErrConflict)
}

// sealedAt returns the sequence of a selection's newest sealed message at or before seq, or 0.
func (a *Archive) sealedAt(ctx context.Context, sel selection, seq uint64) (uint64, error) {
	for msg, err := range a.backward(ctx, sel) {
		if err != nil || msg.Seq <= seq {
			return msg.Seq, err
		}
	}
	return 0, nil
}

// isVoid reports whether a message that was read from its stream is void. So is a session's value
// from the range that has been sealed: see [Sessions].
func (a *Archive) isVoid(ctx context.Context, sel selection, msg Msg) (bool, error) {
	if sel.stream == sessionStream {
		upTo, err := a.sealedUpTo(ctx)
		if err != nil || msg.Seq <= upTo {
			return err == nil, err
		}
	}
	if !beginsAnew(msg) {
		return false, nil
	}
	follows, _ := strconv.ParseUint(msg.Header.Get(followsHeader), 10, 64) // With no header, it follows nothing.
	sealed, err := a.sealedAt(ctx, sel, msg.Seq)
	return follows < sealed && sealed < msg.Seq, err
}

// beginsAnew reports whether a message was stored with a guard of 0.
func beginsAnew(msg Msg) bool { return msg.Header.Get(jetstream.ExpectedLastSubjSeqHeader) == "0" }

// removeVoid removes a selection's void message, which is then its only one in the stream.
// It returns [ErrConflict] if the stream has one that counts.
func (a *Archive) removeVoid(ctx context.Context, sel selection) error {
	msg, err := a.streams.Last(ctx, sel.stream, sel.filter)
	if err != nil {
		return ignoreNotFound(err)
	}
	void, err := a.isVoid(ctx, sel, msg)
	if !void {
		return cmp.Or(err, ErrConflict)
	}
	return a.streams.Purge(ctx, sel.stream, sel.filter, msg.Seq+1)
}

// IsVoid reports whether a delivered message of [RunStream] is no part of its run's log, since a
// frozen worker stored it after that had been sealed and trimmed. Nothing may be done for it.
func (r *Runs) IsVoid(ctx context.Context, msg Msg) (bool, error) {
	if !beginsAnew(msg) { // As most do not, which spares them the rest.
		return false, nil
	}
	return r.archive.isVoid(ctx, logOf(runOf(msg.Subject)), msg)
}
