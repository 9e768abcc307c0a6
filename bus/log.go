package bus

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
)

// Record is an event and its place in its stream.
type Record struct {
	Event events.Event
	Seq   uint64
}

// Log yields a run's logged events after a record, or all of them after the zero one.
func (r Runs) Log(ctx context.Context, run string, after Record) iter.Seq2[Record, error] {
	return r.bus.numbered(ctx, r.logged(ctx, run, after.Seq), after)
}

// LastEvent returns the newest event in a run's log, or [ErrNotFound].
func (r Runs) LastEvent(ctx context.Context, run string) (Record, error) {
	msg, err := r.bus.Last(ctx, runStream, runFilter(run))
	if err != nil {
		return Record{}, err
	}
	rec, err := r.Decode(ctx, msg)
	if errors.Is(err, ErrUnreadable) {
		return r.bus.lastReadable(ctx, run)
	}
	return rec, err
}

// LastLogged returns when an event of a type was last stored in any run, or the zero time.
func (r Runs) LastLogged(ctx context.Context, kind events.Type) (time.Time, error) {
	msg, err := r.bus.Last(ctx, runStream, logPrefix+"*.*.*."+string(kind))
	if errors.Is(err, ErrNotFound) {
		return time.Time{}, nil
	}
	return msg.Time, err
}

// Starts yields the run.started events of an agent's session, newest first.
// Empty names match all.
func (r Runs) Starts(ctx context.Context, agent, session string) iter.Seq2[Record, error] {
	return r.StartsBefore(ctx, agent, session, time.Time{})
}

// StartsBefore is [Runs.Starts] from about a time back, unless that is zero.
func (r Runs) StartsBefore(ctx context.Context, agent, session string, from time.Time) iter.Seq2[Record, error] {
	filter := "keel.log.*." + Token(agent) + "." + Token(session) + "." + string(events.TypeRunStarted)
	return r.records(ctx, runStream, r.bus.walkBackFrom(ctx, runStream, filter, from))
}

// records decodes messages, and sets aside those that it cannot.
func (r Runs) records(ctx context.Context, stream string, msgs iter.Seq2[Msg, error]) iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		for msg, err := range msgs {
			var rec Record
			if err == nil {
				rec, err = r.Decode(ctx, msg)
			}
			if errors.Is(err, ErrUnreadable) {
				r.bus.Store.SetAside(ctx, stream, msg, err)
			} else if !yield(rec, err) || err != nil {
				return
			}
		}
	}
}

// Decode reads an event, and puts back data that was stored apart. If it never
// can, the error is [ErrUnreadable].
func (r Runs) Decode(ctx context.Context, msg Msg) (Record, error) {
	var e events.Event
	if err := e.UnmarshalJSON(msg.Data); err != nil {
		return Record{}, fmt.Errorf("message %d is %w: %w", msg.Seq, ErrUnreadable, err)
	}
	if strings.HasPrefix(msg.Subject, logPrefix) && e.Run != runOf(msg.Subject) {
		return Record{}, fmt.Errorf("message %d is %w: its body and its subject name different runs", msg.Seq, ErrUnreadable)
	}
	if e.DataRef != "" {
		if err := r.bus.admitPayload(ctx, e.DataRef); err != nil {
			return Record{}, err
		}
		data, err := r.bus.Blobs.Get(ctx, e.DataRef)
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
