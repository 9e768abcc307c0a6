package bus

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
)

// Runs holds the log of each run: its events, numbered from 1, in [RunStream]. It appends
// to logs (append.go), reads them (this file), follows them live (runs_follow.go), and
// lists and erases them (runs_list.go).
type Runs struct {
	streams  *Streams
	blobs    *Blobs
	inbox    *Inbox
	requests *Requests
	damage   *Damage

	feeds feeds
}

// Record is an event and its sequence in its stream.
type Record struct {
	Event events.Event
	Seq   uint64
}

// Log yields a run's events after a record, or all of them after the zero Record, up to the
// last that was stored when it began. An unknown run has none.
//
// Where events are corrupt or missing, it yields an [events.LogDamaged]. It returns
// [ErrLogRestarted] if the run was erased and started again since after was read.
func (r *Runs) Log(ctx context.Context, run string, after Record) iter.Seq2[Record, error] {
	return iterate(func(emit func(Record) error) error {
		last := after
		for msg, err := range r.messages(ctx, run, after.Seq) {
			if err != nil {
				return err
			}
			records, err := r.checkNext(ctx, last, msg, last.Seq == after.Seq)
			if err != nil {
				return err
			}
			for _, last = range records {
				if err := emit(last); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// LastEvent returns the newest event in a run's log, or [ErrNotFound].
func (r *Runs) LastEvent(ctx context.Context, run string) (Record, error) {
	msg, err := r.streams.Last(ctx, RunStream, runFilter(run))
	if err != nil {
		return Record{}, err
	}
	rec, err := r.Decode(ctx, msg)
	if errors.Is(err, ErrUnreadable) {
		return r.lastReadable(ctx, run)
	}
	return rec, err
}

// Locate returns the agent and session of a run that is queued or in the log, or [ErrUnknownRun].
func (r *Runs) Locate(ctx context.Context, run string) (events.Ref, error) {
	rec, err := r.LastEvent(ctx, run)
	if !errors.Is(err, ErrNotFound) {
		return rec.Event.Ref, err
	}
	q, err := r.inbox.Find(ctx, "", run)
	if !errors.Is(err, ErrNotFound) {
		return q.Ref, err
	}
	rec, err = r.LastEvent(ctx, run) // It may have left the inbox since the first read.
	if errors.Is(err, ErrNotFound) {
		return events.Ref{}, ErrUnknownRun
	}
	return rec.Event.Ref, err
}

// Decode reads the event in a message, and loads its data from [Blobs] if it was stored
// there. It returns [ErrUnreadable] if either is corrupt or gone.
func (r *Runs) Decode(ctx context.Context, msg Msg) (Record, error) {
	var e events.Event
	if err := e.UnmarshalJSON(msg.Data); err != nil {
		return Record{}, fmt.Errorf("message %d is %w: %w", msg.Seq, ErrUnreadable, err)
	}
	if strings.HasPrefix(msg.Subject, logPrefix) && e.Run != runOf(msg.Subject) {
		return Record{}, fmt.Errorf("message %d is %w: its body and its subject name different runs", msg.Seq, ErrUnreadable)
	}
	if e.DataRef != "" {
		if err := r.blobs.admit(ctx, e.DataRef); err != nil {
			return Record{}, err
		}
		data, err := r.blobs.Get(ctx, e.DataRef)
		if err != nil {
			return Record{}, err
		}
		e.Data, err = (events.Raw{Kind: e.Type(), JSON: data}).Decode()
		if err != nil {
			return Record{}, fmt.Errorf("the data of message %d is %w: %w", msg.Seq, ErrUnreadable, err)
		}
		e.DataRef = ""
	}
	return Record{Event: e, Seq: msg.Seq}, nil
}

// AsPublished returns a message of [RunStream] as a subscriber to keel.run. should see it:
// on its public subject, and with any data that was stored in [Blobs]. If that data is
// gone, the message keeps its reference to it.
func (r *Runs) AsPublished(ctx context.Context, msg Msg) (Msg, error) {
	if bytes.Contains(msg.Data, []byte(blobRefPrefix)) {
		rec, err := r.Decode(ctx, msg)
		if err == nil {
			msg.Data, err = rec.Event.MarshalJSON()
		}
		// Data that was erased will not come back, and must not hold up the events behind it.
		if err != nil && !errors.Is(err, ErrUnreadable) {
			return Msg{}, err
		}
	}
	msg.Subject = publicSubject(msg.Subject)
	return msg, nil
}

// records decodes messages, and reports and skips those that are corrupt.
func (r *Runs) records(ctx context.Context, stream string, msgs iter.Seq2[Msg, error]) iter.Seq2[Record, error] {
	return iterate(func(emit func(Record) error) error {
		for msg, err := range msgs {
			if err != nil {
				return err
			}
			rec, err := r.Decode(ctx, msg)
			if errors.Is(err, ErrUnreadable) {
				r.damage.Report(ctx, stream, msg, err)
				continue
			}
			if err != nil {
				return err
			}
			if err := emit(rec); err != nil {
				return err
			}
		}
		return nil
	})
}

// messages yields a run's messages after a sequence, up to the last that was stored when it began.
//
// To find the next match of a wildcard, the server reads every message in between, which for
// a run that waited may be most of the store. But each event's guard has the sequence of the
// one before it, so the log is read backwards along the guards, and then yielded in order.
func (r *Runs) messages(ctx context.Context, run string, after uint64) iter.Seq2[Msg, error] {
	return iterate(func(emit func(Msg) error) error {
		filter := runFilter(run)
		last, err := r.streams.Last(ctx, RunStream, filter)
		if err != nil {
			return ignoreNotFound(err)
		}
		if after == 0 { // The server's index has the first, and many callers want no more.
			first, err := r.streams.Next(ctx, RunStream, filter, 1)
			if err != nil {
				return ignoreNotFound(err)
			}
			if err := emit(first); err != nil {
				return err
			}
			after = first.Seq
		}
		newestFirst, err := r.readBack(ctx, filter, after, last)
		if err != nil {
			return err
		}
		for _, msg := range slices.Backward(newestFirst) {
			if msg.Subject == "" {
				msg, err = r.streams.get(ctx, RunStream, getRequest{Seq: msg.Seq})
				if err != nil {
					return ignoreNotFound(err)
				}
			}
			if err := emit(msg); err != nil {
				return err
			}
		}
		return nil
	})
}

// readBackBytes bounds the memory of [Runs.readBack].
const readBackBytes = 1 << 20

// readBack returns a log's messages from last back to after a sequence. Beyond
// [readBackBytes] they have only their Seq, and must be read again.
func (r *Runs) readBack(ctx context.Context, filter string, after uint64, last Msg) (msgs []Msg, err error) {
	for msg, held := last, 0; msg.Seq > after; {
		seq, before := msg.Seq, predecessor(msg, filter)
		held += len(msg.Data)
		if held > readBackBytes {
			msg = Msg{Seq: seq}
		}
		msgs = append(msgs, msg)
		if before <= after {
			break
		}
		msg, err = r.streams.get(ctx, RunStream, getRequest{Seq: before})
		if err != nil && !errors.Is(err, ErrNotFound) {
			return nil, err
		}
		if runOf(msg.Subject) != runOf(filter) { // A foreign or lost message has broken the chain of guards.
			rest, err := r.streams.Between(ctx, RunStream, filter, after, seq-1)
			slices.Reverse(rest)
			return append(msgs, rest...), err
		}
	}
	return msgs, nil
}

// predecessor returns the sequence of the message before msg in its log. An event with no
// guard was stored in a batch, right after the one before it.
func predecessor(msg Msg, filter string) uint64 {
	seq, err := strconv.ParseUint(msg.Header.Get(jetstream.ExpectedLastSubjSeqHeader), 10, 64)
	if err != nil || seq >= msg.Seq || msg.Header.Get(jetstream.ExpectedLastSubjSeqSubjHeader) != filter {
		return msg.Seq - 1
	}
	return seq
}
