package bus

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
)

const eventContentType = "application/cloudevents+json"

// Entry is an event that is ready to be appended.
type Entry struct {
	// Event is what a reader of the log will get, so that state that is folded from
	// it equals state that is read back.
	Event events.Event
	msg   *nats.Msg
}

// Prepare encodes an event, and stores its data apart if that is large.
func (r Runs) Prepare(ctx context.Context, e events.Event) (Entry, error) {
	raw, err := events.Encode(e.Data)
	if err != nil {
		return Entry{}, err
	}
	stored := e
	stored.Data = raw
	if e.Data, err = raw.Decode(); err != nil {
		return Entry{}, err
	}
	if len(raw.JSON) > MaxInline {
		stored.Data = events.Raw{Kind: raw.Kind}
		if stored.DataRef, err = r.bus.Blobs.Put(ctx, e.Ref, raw.JSON); err != nil {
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

// Append is [Runs.AppendAll] for one event.
func (r Runs) Append(ctx context.Context, e events.Event, after uint64) (Record, error) {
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

// AppendAll adds events to their run's log, if the run's last event is still the
// one at sequence after (0 for a new run), and otherwise returns [ErrConflict].
// Beside an error it returns those that were stored before it. After any other
// error than that, more of them may be.
//
// Nothing else may write to the log: a replicated stream accepts a stale guard
// that follows an unguarded write.
func (r Runs) AppendAll(ctx context.Context, entries []Entry, after uint64) (stored []Record, err error) {
	run := entries[0].Event.Run
	w := &write{key: runFilter(run), alone: func() error {
		for _, entry := range entries {
			seq, err := r.appendOne(ctx, entry, after)
			if err != nil {
				return err
			}
			stored, after = append(stored, Record{Event: entry.Event, Seq: seq}), seq
		}
		return nil
	}}
	for _, entry := range entries {
		w.msgs = append(w.msgs, entry.msg)
	}
	guard(w.msgs[0], w.key, after) // In a batch, the others stand or fall with it.
	if err := r.bus.store(runStream, w); err != nil {
		return stored, fmt.Errorf("append %s: %w", entries[len(stored)].Event.Type(), err)
	}
	for i := len(stored); i < len(entries); i++ {
		stored = append(stored, Record{Event: entries[i].Event, Seq: w.last - uint64(len(entries)-1-i)})
	}
	return stored, nil
}

func (r Runs) appendOne(ctx context.Context, entry Entry, after uint64) (uint64, error) {
	run := entry.Event.Run
	seq, err := r.bus.PublishGuarded(ctx, entry.msg, runFilter(run), after)
	if errors.Is(err, ErrConflict) {
		if later := r.bus.pastStrays(ctx, run, after); later > after {
			return r.bus.PublishGuarded(ctx, entry.msg, runFilter(run), later)
		}
	}
	return seq, err
}

// Swap is [Bus.PublishGuarded] by the message's own subject, after some messages that need no guard.
func (b *Bus) Swap(ctx context.Context, stream string, msg *nats.Msg, after uint64, before ...*nats.Msg) (seq uint64, err error) {
	guard(msg, msg.Subject, after)
	w := &write{key: msg.Subject, msgs: append(before, msg), alone: func() (err error) {
		for _, first := range before {
			if _, err := b.publish(ctx, first); err != nil {
				return err
			}
		}
		seq, err = b.PublishGuarded(ctx, msg, msg.Subject, after)
		return err
	}}
	err = b.store(stream, w)
	return max(seq, w.last), err
}

// guard has the server store msg only if the last message that matches filter is at sequence after.
func guard(msg *nats.Msg, filter string, after uint64) {
	if msg.Header == nil {
		msg.Header = nats.Header{}
	}
	msg.Header.Set(jetstream.ExpectedLastSubjSeqHeader, strconv.FormatUint(after, 10))
	msg.Header.Set(jetstream.ExpectedLastSubjSeqSubjHeader, filter)
}

// PublishGuarded stores msg if the last message that matches filter is at
// sequence after, and returns its own sequence, or [ErrConflict].
func (b *Bus) PublishGuarded(ctx context.Context, msg *nats.Msg, filter string, after uint64) (uint64, error) {
	guard(msg, filter, after)
	for giveUp := time.Now().Add(requestTimeout); ; {
		ack, err := b.publish(ctx, msg)
		switch code := errorCode(err); {
		case err == nil:
			return ack.Sequence, nil
		case code == jetstream.JSErrCodeStreamWrongLastSequence:
			if after == 0 {
				b.coverRot(ctx, msg, filter, err)
			}
			return 0, ErrConflict
		case code != jetstream.JSErrCodeStreamWrongLastSequenceConstant || time.Now().After(giveUp):
			return 0, err
		}
		// A replicated stream has another write in flight, which is no verdict on this one.
		if err := Pause(ctx, time.Millisecond); err != nil {
			return 0, err
		}
	}
}
