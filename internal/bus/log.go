package bus

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
)

const eventContentType = "application/cloudevents+json"

// Record is an event and its place in its stream.
type Record struct {
	Event events.Event
	Seq   uint64
}

// Append adds an event to its run's log, if the run's last event is still the
// one at sequence after (0 for a new run), and otherwise returns [ErrConflict].
// After any other error the event may or may not be stored.
//
// Nothing else may write to the log: a replicated stream accepts a stale guard
// that follows an unguarded write.
//
// The record is what a reader of the log will get, so that state that is folded
// from it equals state that is read back.
func (b *Bus) Append(ctx context.Context, e events.Event, after uint64) (Record, error) {
	raw, err := events.Encode(e.Data)
	if err != nil {
		return Record{}, err
	}
	stored := e
	stored.Data = raw
	if e.Data, err = raw.Decode(); err != nil {
		return Record{}, err
	}
	if len(raw.JSON) > MaxInline {
		stored.Data = events.Raw{Kind: raw.Kind}
		if stored.DataRef, err = b.PutBlob(ctx, e.Ref, raw.JSON); err != nil {
			return Record{}, err
		}
	}
	msg, err := eventMsg(logSubject(e), stored)
	if err != nil {
		return Record{}, err
	}
	seq, err := b.PublishGuarded(ctx, msg, runFilter(e.Run), after)
	if errors.Is(err, ErrConflict) {
		if guard := b.pastStrays(ctx, e.Run, after); guard > after {
			seq, err = b.PublishGuarded(ctx, msg, runFilter(e.Run), guard)
		}
	}
	if err != nil {
		return Record{}, fmt.Errorf("append %s: %w", e.Type(), err)
	}
	return Record{Event: e, Seq: seq}, nil
}

// PublishGuarded stores msg if the last message that matches filter is at
// sequence after, and returns its own sequence, or [ErrConflict].
func (b *Bus) PublishGuarded(ctx context.Context, msg *nats.Msg, filter string, after uint64) (uint64, error) {
	for giveUp := time.Now().Add(requestTimeout); ; {
		ack, err := b.publish(ctx, msg, jetstream.WithExpectLastSequenceForSubject(after, filter))
		switch code := errorCode(err); {
		case err == nil:
			return ack.Sequence, nil
		case code == jetstream.JSErrCodeStreamWrongLastSequence:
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

func eventMsg(subject string, e events.Event) (*nats.Msg, error) {
	body, err := e.MarshalJSON()
	header := nats.Header{"Content-Type": {eventContentType}}
	return &nats.Msg{Subject: subject, Header: header, Data: body}, err
}

// Log yields a run's logged events after a record, or all of them after the zero one.
func (b *Bus) Log(ctx context.Context, run string, after Record) iter.Seq2[Record, error] {
	return b.numbered(ctx, b.Walk(ctx, runStream, runFilter(run), after.Seq), after)
}

// LastEvent returns the newest event in a run's log, or [ErrNotFound].
func (b *Bus) LastEvent(ctx context.Context, run string) (Record, error) {
	msg, err := b.Last(ctx, runStream, runFilter(run))
	if err != nil {
		return Record{}, err
	}
	rec, err := b.Decode(ctx, msg)
	if errors.Is(err, ErrUnreadable) {
		return b.lastReadable(ctx, run)
	}
	return rec, err
}

// Starts yields the run.started events of an agent's session, newest first.
// Empty names match all.
func (b *Bus) Starts(ctx context.Context, agent, session string) iter.Seq2[Record, error] {
	filter := "keel.log.*." + Token(agent) + "." + Token(session) + "." + string(events.TypeRunStarted)
	return b.records(ctx, runStream, b.WalkBack(ctx, runStream, filter))
}

// records decodes messages, and sets aside those that it cannot.
func (b *Bus) records(ctx context.Context, stream string, msgs iter.Seq2[Msg, error]) iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		for msg, err := range msgs {
			var rec Record
			if err == nil {
				rec, err = b.Decode(ctx, msg)
			}
			if errors.Is(err, ErrUnreadable) {
				b.SetAside(ctx, stream, msg, err)
			} else if !yield(rec, err) || err != nil {
				return
			}
		}
	}
}

// Decode reads an event, and puts back data that was stored apart. If it never
// can, the error is [ErrUnreadable].
func (b *Bus) Decode(ctx context.Context, msg Msg) (Record, error) {
	var e events.Event
	if err := e.UnmarshalJSON(msg.Data); err != nil {
		return Record{}, fmt.Errorf("message %d is %w: %w", msg.Seq, ErrUnreadable, err)
	}
	if strings.HasPrefix(msg.Subject, logPrefix) && e.Run != runOf(msg.Subject) {
		return Record{}, fmt.Errorf("message %d is %w: its body and its subject name different runs", msg.Seq, ErrUnreadable)
	}
	if e.DataRef != "" {
		data, err := b.Blob(ctx, e.DataRef)
		if err != nil {
			return Record{}, err
		}
		if e.Data, err = (events.Raw{Kind: e.Type(), JSON: data}).Decode(); err != nil {
			return Record{}, fmt.Errorf("the data of message %d is %w: %w", msg.Seq, ErrUnreadable, err)
		}
		e.DataRef = ""
	}
	return Record{Event: e, Seq: msg.Seq}, nil
}
