package index

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
)

// follower brings the tables up to date with the store. It has no consumer, so it holds no sealing back.
type follower struct {
	bus  *bus.Bus
	db   *database
	file *file
	// progress is the checkpoint's sequence of the log, for other goroutines.
	progress *atomic.Uint64
	// caughtUp is when the latest pass that succeeded began.
	caughtUp time.Time
}

// checkpoint is how far the tables reflect the store. It is committed with them.
type checkpoint struct{ Log, Erasures mark }

// mark is a position in a stream, with enough to tell if the stream is still the same.
type mark struct {
	Created time.Time
	Seq     uint64
	// Time is that of the message at Seq or, if that was never read, of one before it.
	Time time.Time
}

func (m *mark) pass(msg bus.Msg) {
	if msg.Seq > m.Seq {
		m.Seq, m.Time = msg.Seq, msg.Time
	}
}

// catchUp indexes all that was stored or erased before it was called.
func (f *follower) catchUp(ctx context.Context) error {
	began := time.Now()
	at, err := f.db.checkpoint(ctx)
	if err := errors.Join(err, f.file.check(), f.checkRoom()); err != nil {
		return err
	}
	// The erasures are read before the log and applied after it, so each finds its run's start indexed.
	erasures, err := f.readErasures(ctx, &at.Erasures)
	if err != nil {
		return err
	}
	if err := f.readLog(ctx, &at); err != nil {
		return err
	}
	if err := f.forget(ctx, at, erasures); err != nil {
		return err
	}
	f.caughtUp = began
	f.progress.Store(at.Log.Seq)
	return nil
}

func (f *follower) checkRoom() error {
	if f.bus.Streams.Spare() < leastSpare {
		return errNoRoom
	}
	return nil
}

// verify returns a stream's state, or [errStale] if the stream no longer has what was read of it:
// it was restored, or a power cut took back its latest messages.
func (f *follower) verify(ctx context.Context, stream string, at *mark) (jetstream.StreamState, error) {
	info, err := f.bus.Streams.Info(ctx, stream)
	if err != nil {
		return jetstream.StreamState{}, fmt.Errorf("look at the stream %s: %w", stream, err)
	}
	if at.Created.IsZero() {
		at.Created = info.Created
	}
	same := at.Created.Equal(info.Created) && at.Seq <= info.State.LastSeq
	if same && at.Seq > 0 {
		msg, err := f.bus.Streams.At(ctx, stream, at.Seq)
		if err != nil && !errors.Is(err, bus.ErrNotFound) {
			return info.State, err
		}
		same = err != nil || msg.Time.Equal(at.Time)
	}
	if !same {
		return info.State, fmt.Errorf("%w: %s is not the stream that it read", errStale, stream)
	}
	return info.State, nil
}

// erasureTime is how long after its announcement a run may still be in the log.
const erasureTime = time.Minute

// readErasures returns the erasures that have yet to be applied. It moves the mark only in a new
// index, past those that are over: the store no longer has their runs.
func (f *follower) readErasures(ctx context.Context, at *mark) (erasures []bus.Erasure, _ error) {
	isNew := at.Created.IsZero()
	state, err := f.verify(ctx, bus.ErasureStream, at)
	if err != nil || state.LastSeq == at.Seq {
		return nil, err
	}
	if isNew {
		at.Seq = max(state.FirstSeq, 1) - 1
	}
	next := at.Seq + 1
	for erasure, err := range f.bus.Runs.ErasuresAfter(ctx, at.Seq) {
		switch {
		case err != nil:
			return nil, err
		case erasure.Msg.Seq != next:
			return nil, fmt.Errorf("%w: it has missed some erasures", errStale)
		case isNew && len(erasures) == 0 && time.Since(erasure.Msg.Time) > erasureTime:
			at.pass(erasure.Msg)
		default:
			erasures = append(erasures, erasure)
		}
		next++
	}
	if next <= state.LastSeq {
		return nil, fmt.Errorf("%w: it has missed some erasures", errStale)
	}
	return erasures, nil
}

// batchBytes bounds the messages that are held in memory, and go into one transaction.
const batchBytes = 4 << 20

func (f *follower) readLog(ctx context.Context, at *checkpoint) error {
	isNew := at.Log.Created.IsZero()
	state, err := f.verify(ctx, bus.RunStream, &at.Log)
	if err != nil || state.LastSeq == at.Log.Seq && !isNew {
		return err
	}
	pending, highest := batch{}, at.Log
	for msg, err := range f.bus.Runs.History(ctx, bus.Msg{Seq: at.Log.Seq, Time: at.Log.Time}) {
		if err != nil {
			return err
		}
		pending.add(msg)
		highest.pass(msg)
		// The archive is not in order of sequence, so a pass that is cut short there reads it again.
		if !msg.Sealed {
			at.Log = highest
		}
		if pending.bytes < batchBytes {
			continue
		}
		if err := errors.Join(f.file.check(), f.checkRoom()); err != nil {
			return err
		}
		if err := f.write(ctx, pending, *at); err != nil {
			return err
		}
		f.progress.Store(highest.Seq)
		pending = batch{}
	}
	at.Log = highest
	at.Log.Seq = max(at.Log.Seq, state.LastSeq) // The log's last messages may have been erased.
	return f.write(ctx, pending, *at)
}

func (f *follower) forget(ctx context.Context, at checkpoint, erasures []bus.Erasure) error {
	if len(erasures) == 0 {
		return nil
	}
	scrub := false
	err := f.db.transact(ctx, at, func() error {
		for _, erasure := range erasures {
			scrub = scrub || erasure.Scrub
			if err := f.db.forget(ctx, erasure.Run, erasure.Before); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil && scrub {
		err = f.db.scrub(ctx)
	}
	if err != nil {
		return err
	}
	// The mark moves last, so that a scrub which is cut short is done again.
	at.Erasures.pass(erasures[len(erasures)-1].Msg)
	return f.db.saveCheckpoint(ctx, at)
}

func (db *database) checkpoint(ctx context.Context) (at checkpoint, _ error) {
	var stored []byte
	if err := db.get(ctx, "SELECT (SELECT checkpoint FROM checkpoint)", nil, &stored); err != nil {
		return at, err
	}
	err := decode(stored, &at)
	return at, err
}

func (db *database) saveCheckpoint(ctx context.Context, at checkpoint) error {
	stored, _ := json.Marshal(at) // Numbers and stored times always encode.
	return db.exec(ctx, "UPDATE checkpoint SET checkpoint = ?", stored)
}

// transact commits some changes together with a checkpoint. After an error the database must be
// closed, which rolls them back.
func (db *database) transact(ctx context.Context, at checkpoint, change func() error) error {
	if err := db.exec(ctx, "BEGIN"); err != nil {
		return err
	}
	if err := change(); err != nil {
		return err
	}
	if err := db.saveCheckpoint(ctx, at); err != nil {
		return err
	}
	return db.exec(ctx, "COMMIT")
}
