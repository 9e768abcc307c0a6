package bus

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus/internal/inproc"
	"github.com/keel-agents/keel/events"
)

const eventContentType = "application/cloudevents+json"

// Entry is an event that [Runs.Prepare] has made ready to append.
type Entry struct {
	// Event is what a reader of the log will get, so that state that is folded from
	// it equals state that is read back.
	Event events.Event
	msg   *nats.Msg
}

// Prepare encodes an event. Data over [MaxInline] is stored in [Blobs] at once, and the entry
// refers to it. An event that cannot be encoded gives a [Permanent] error.
func (r *Runs) Prepare(ctx context.Context, e events.Event) (Entry, error) {
	raw, err := events.Encode(e.Data)
	if err != nil {
		return Entry{}, err
	}
	stored := e
	stored.Data = raw
	e.Data, err = asRead(e.Data, raw)
	if err != nil {
		return Entry{}, err
	}
	if len(raw.JSON) > MaxInline {
		stored.Data = events.Raw{Kind: raw.Kind}
		stored.DataRef, err = r.blobs.Put(ctx, e.Ref, raw.JSON)
		if err != nil {
			return Entry{}, err
		}
	}
	msg, err := eventMsg(logSubject(e), stored)
	return Entry{Event: e, msg: msg}, err
}

func eventMsg(subject string, e events.Event) (*nats.Msg, error) {
	body, err := e.MarshalJSON()
	header := nats.Header{"Content-Type": {eventContentType}}
	return &nats.Msg{Subject: subject, Header: header, Data: body}, err
}

// Append prepares one event and appends it, as [Runs.AppendAll] does.
func (r *Runs) Append(ctx context.Context, e events.Event, after uint64) (Record, error) {
	entry, err := r.Prepare(ctx, e)
	if err != nil {
		return Record{}, err
	}
	stored, err := r.AppendAll(ctx, []Entry{entry}, after)
	if err != nil {
		return Record{}, err
	}
	return stored[0], nil
}

// AppendAll adds one or more events of a run to its log, if the run's last event is still
// the one at sequence after, which is 0 for a new run. Otherwise it returns [ErrConflict].
//
// With an error, it returns the events that were stored before it. After any error but
// [ErrConflict], more of them may have been stored: read the log to find out.
//
// Nothing else may write to the log, because a replicated stream accepts a stale guard that
// follows an unguarded write.
func (r *Runs) AppendAll(ctx context.Context, entries []Entry, after uint64) (stored []Record, _ error) {
	var cutShort error
	first, err := r.archive.writeAfter(ctx, logOf(entries[0].Event.Run), entries[0].msg, after, func(guard uint64) (uint64, error) {
		together := entries
		if guard == 0 {
			together = entries[:1] // Nothing may follow it until it is known not to be void.
		}
		stored, cutShort = r.store(ctx, together, guard, after)
		if len(stored) == 0 {
			return 0, cutShort
		}
		return stored[0].Seq, nil
	})
	switch {
	case err != nil:
		return nil, err
	case cutShort != nil, len(stored) == len(entries):
		return stored, cutShort
	}
	rest, err := r.store(ctx, entries[1:], first, first)
	return append(stored, rest...), err
}

// store appends entries to a log whose last event is at the sequence after. The guard expects
// that too, or 0 if the event has been trimmed. With an error, it returns those that were stored before it.
func (r *Runs) store(ctx context.Context, entries []Entry, expected, after uint64) (stored []Record, err error) {
	w := inproc.Write{Key: runFilter(entries[0].Event.Run), Singly: func() error {
		for _, entry := range entries {
			seq, err := r.appendOne(ctx, entry, expected, after)
			if err != nil {
				return err
			}
			stored, expected, after = append(stored, Record{Event: entry.Event, Seq: seq}), seq, seq
		}
		return nil
	}}
	for _, entry := range entries {
		w.Msgs = append(w.Msgs, entry.msg)
	}
	guard(w.Msgs[0], w.Key, expected) // A batch is atomic, so one guard covers all the entries.
	last, err := r.streams.commit(RunStream, w)
	if err != nil {
		return stored, fmt.Errorf("append %s: %w", entries[len(stored)].Event.Type(), err)
	}
	for i := len(stored); i < len(entries); i++ { // They went in a batch, which ends at last.
		stored = append(stored, Record{Event: entries[i].Event, Seq: last - uint64(len(entries)-1-i)})
	}
	return stored, nil
}

func (r *Runs) appendOne(ctx context.Context, entry Entry, expected, after uint64) (uint64, error) {
	run := entry.Event.Run
	seq, err := r.streams.PublishGuarded(ctx, entry.msg, runFilter(run), expected)
	if errors.Is(err, ErrConflict) {
		// Another program's message on the run's subjects would otherwise fail the guard for ever.
		if later := r.skipForeign(ctx, run, after); later > after {
			return r.streams.PublishGuarded(ctx, entry.msg, runFilter(run), later)
		}
	}
	return seq, err
}

// GroupCommits reports whether events that are appended together share one flush of the
// disk, as they do after [Store.EnableGroupCommit].
func (r *Runs) GroupCommits() bool { return r.streams.embedded.Committer(RunStream) != nil }

// AwaitFlush returns once a logged event that was delivered is on disk. Call it before acting
// on the event, since a power cut could otherwise take it back: the server delivers a
// batch's messages before it has flushed them, but holds back any read until it has.
// The process that wrote the batch needs no read.
func (r *Runs) AwaitFlush(ctx context.Context, msg Msg) error {
	if msg.Header.Get(inproc.BatchIDHeader) == "" {
		return nil
	}
	if c := r.streams.embedded.Committer(RunStream); c != nil && c.Flushed(msg.Seq) {
		return nil
	}
	_, err := r.streams.get(ctx, RunStream, getRequest{Seq: msg.Seq})
	return ignoreNotFound(err)
}

// Swap stores msg if the last message on its subject is at sequence after, and returns its
// sequence, or [ErrConflict]. Unlike [Streams.PublishGuarded], it may share a group commit.
// The messages in before are stored first with no guard, and may stay after a conflict.
func (s *Streams) Swap(ctx context.Context, stream string, msg *nats.Msg, after uint64, before ...*nats.Msg) (uint64, error) {
	guard(msg, msg.Subject, after)
	var seq uint64
	last, err := s.commit(stream, inproc.Write{Key: msg.Subject, Msgs: append(before, msg), Singly: func() (err error) {
		for _, first := range before {
			if _, err := s.publish(ctx, first); err != nil {
				return err
			}
		}
		seq, err = s.PublishGuarded(ctx, msg, msg.Subject, after)
		return err
	}})
	return max(seq, last), err
}

// commit returns once a write is stored and flushed. If it went in a group commit, last is
// the sequence of its last message, and otherwise 0.
func (s *Streams) commit(stream string, w inproc.Write) (last uint64, err error) {
	if stream == PromptStream && s.embedded != nil {
		sent := s.embedded.Admit(w.Size())
		defer sent()
	}
	if c := s.embedded.Committer(stream); c != nil {
		return c.Commit(w)
	}
	return 0, w.Singly()
}

// PublishGuarded stores msg if the last message that matches filter is at sequence after,
// which is 0 if there must be none. It returns the new sequence, or [ErrConflict]. It sets
// the guard in msg's headers.
func (s *Streams) PublishGuarded(ctx context.Context, msg *nats.Msg, filter string, after uint64) (uint64, error) {
	guard(msg, filter, after)
	for giveUp := time.Now().Add(requestTimeout); ; {
		ack, err := s.publish(ctx, msg)
		switch code := errorCode(err); {
		case err == nil:
			return ack.Sequence, nil
		case code == jetstream.JSErrCodeStreamWrongLastSequence:
			if after == 0 {
				s.markCorruption(ctx, msg, filter, err)
			}
			return 0, ErrConflict
		case code != jetstream.JSErrCodeStreamWrongLastSequenceConstant || time.Now().After(giveUp):
			return 0, err
		}
		// A replicated stream has another write in flight, so this one was neither stored nor beaten.
		if err := Pause(ctx, time.Millisecond); err != nil {
			return 0, err
		}
	}
}

// guard has the server store msg only if the last message that matches filter is at sequence after.
func guard(msg *nats.Msg, filter string, after uint64) {
	if msg.Header == nil {
		msg.Header = nats.Header{}
	}
	msg.Header.Set(jetstream.ExpectedLastSubjSeqHeader, strconv.FormatUint(after, 10))
	msg.Header.Set(jetstream.ExpectedLastSubjSeqSubjHeader, filter)
}

// guardOf returns the sequence that [guard] has set in a header.
func guardOf(header nats.Header) uint64 {
	seq, _ := strconv.ParseUint(header.Get(jetstream.ExpectedLastSubjSeqHeader), 10, 64)
	return seq
}
