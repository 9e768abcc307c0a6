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
	"sync/atomic"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/iterate"
)

// Runs holds the log of each run: its events, numbered from 1, in [RunStream] or the [Archive]. It appends
// to logs (append.go), reads them (this file), follows them live (runs_follow.go), and
// lists and erases them (runs_list.go).
type Runs struct {
	streams  *Streams
	archive  *Archive
	blobs    *Blobs
	inbox    *Inbox
	requests *Requests
	damage   *Damage

	feeds    feeds
	chunks   chunkSender
	erasures atomic.Uint64
	// asks counts the calls of [Runs.Ask] that are under way.
	asks atomic.Int64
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
	return iterate.Over(func(emit func(Record) error) error {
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
	msg, err := r.archive.last(ctx, logOf(run))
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
	return iterate.Over(func(emit func(Record) error) error {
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
func (r *Runs) messages(ctx context.Context, run string, after uint64) iter.Seq2[Msg, error] {
	return iterate.Over(func(emit func(Msg) error) error {
		reader := &logReader{runs: r, log: logOf(run), at: after, yield: emit}
		for {
			if err := reader.read(ctx); !errors.Is(err, errRemoved) {
				return err
			}
		}
	})
}

// errRemoved means that a message was trimmed or erased during a read, which must look again.
var errRemoved = errors.New("a message was removed")

// logReader is a cursor in one run's messages.
type logReader struct {
	runs  *Runs
	log   selection
	at    uint64
	yield func(Msg) error
}

func (l *logReader) emit(msg Msg) error {
	l.at = msg.Seq
	return l.yield(msg)
}

// read reads the stream first. If that leaves a gap, the archive has what was trimmed by then.
func (l *logReader) read(ctx context.Context) error {
	last, err := l.runs.streams.Last(ctx, RunStream, l.log.filter)
	if errors.Is(err, ErrNotFound) {
		return l.readSealed(ctx)
	}
	if err == nil && l.at == 0 {
		err = l.readStart(ctx)
	}
	if err != nil {
		return err
	}
	newestFirst, err := l.runs.readBack(ctx, l.log.filter, l.at, last)
	if err != nil || len(newestFirst) == 0 {
		return err
	}
	if oldest := newestFirst[len(newestFirst)-1]; l.at == 0 || predecessor(oldest, l.log.filter) != l.at {
		if err := l.readSealed(ctx); err != nil {
			return err
		}
	}
	for _, msg := range slices.Backward(newestFirst) {
		if err := l.readStored(ctx, msg); err != nil {
			return err
		}
	}
	return nil
}

// readStart emits the run's first event if the stream has it. The server's index finds it at
// once, and many callers want no more.
func (l *logReader) readStart(ctx context.Context) error {
	first, err := l.runs.streams.Next(ctx, RunStream, l.log.filter, 1)
	if err != nil || !isType(first.Subject, events.TypeRunStarted) {
		return ignoreNotFound(err)
	}
	return l.readStored(ctx, first)
}

func (l *logReader) readSealed(ctx context.Context) error {
	for msg, err := range l.runs.archive.forward(ctx, l.log.owner, l.at) {
		if err != nil {
			return err
		}
		if err := l.emit(msg); err != nil {
			return err
		}
	}
	return nil
}

// readStored emits a message of the stream, unless the archive had it or it is void. It reads
// one again of which it is given only the sequence.
func (l *logReader) readStored(ctx context.Context, msg Msg) (err error) {
	if msg.Seq <= l.at {
		return nil
	}
	if msg.Subject == "" {
		msg, err = l.runs.streams.get(ctx, RunStream, getRequest{Seq: msg.Seq})
	}
	if errors.Is(err, ErrNotFound) {
		return errRemoved
	}
	if err != nil {
		return err
	}
	void, err := l.runs.archive.isVoid(ctx, l.log, msg)
	if void || err != nil {
		return err
	}
	return l.emit(msg)
}

// readBackBytes bounds the memory of [Runs.readBack].
const readBackBytes = 1 << 20

// readBack returns a log's messages from last back to after a sequence. Beyond
// [readBackBytes] they have only their Seq and Header, and must be read again.
//
// To find the next match of a wildcard, the server reads every message in between, which for
// a run that waited may be most of the stream. But each event's guard has the sequence of the
// one before it, so the log is read backwards along the guards.
func (r *Runs) readBack(ctx context.Context, filter string, after uint64, last Msg) (msgs []Msg, err error) {
	for msg, held := last, 0; msg.Seq > after; {
		seq, before := msg.Seq, predecessor(msg, filter)
		held += len(msg.Data)
		if held > readBackBytes {
			msg = Msg{Seq: seq, Header: msg.Header}
		}
		msgs = append(msgs, msg)
		if before <= after {
			break
		}
		msg, err = r.streams.get(ctx, RunStream, getRequest{Seq: before})
		if err != nil && !errors.Is(err, ErrNotFound) {
			return nil, err
		}
		if runOf(msg.Subject) != runOf(filter) { // A message was trimmed, is foreign or is lost.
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
