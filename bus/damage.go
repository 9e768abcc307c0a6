package bus

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"

	"github.com/keel-agents/keel/events"
)

// ErrBegunAgain means that a run was erased and started anew since its log was last read.
var ErrBegunAgain = errors.New("its log has begun again since it was read")

// stray reports whether a message on a run's subjects is someone else's, and no
// event. It is no part of the log, and does the run no harm.
func stray(msg Msg) bool {
	return msg.Header.Get("Content-Type") != eventContentType && new(events.Event).UnmarshalJSON(msg.Data) != nil
}

// pastStrays returns the guard for an append after a sequence: a later one, if
// nothing but strays has come since.
func (b *Bus) pastStrays(ctx context.Context, run string, after uint64) uint64 {
	if last, err := b.Last(ctx, runStream, runFilter(run)); err != nil || !stray(last) {
		return after
	}
	guard := after
	for msg, err := range b.Runs.logged(ctx, run, after) {
		if err != nil || !stray(msg) {
			return after
		}
		b.Store.SetAside(ctx, runStream, msg, errors.New("it is not an event of Keel's"))
		guard = msg.Seq
	}
	return guard
}

// numbered makes a log of a run's messages after a record. It leaves out strays,
// and puts [events.LogDamaged] where events are missing or cannot be read.
func (b *Bus) numbered(ctx context.Context, msgs iter.Seq2[Msg, error], after Record) iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		last := after
		for msg, err := range msgs {
			var next []Record
			if err == nil {
				next, err = b.following(ctx, last, msg, last.Seq == after.Seq)
			}
			if err != nil {
				yield(Record{}, err)
				return
			}
			for _, last = range next {
				if !yield(last, nil) {
					return
				}
			}
		}
	}
}

// following returns what a message adds to a log that ends in last. If resumed, last is from an earlier read.
func (b *Bus) following(ctx context.Context, last Record, msg Msg, resumed bool) ([]Record, error) {
	rec, err := b.Runs.Decode(ctx, msg)
	got, due := rec.Event.Sequence.Number, last.Event.Sequence.Number+1
	switch {
	case err == nil && got == due:
		return []Record{rec}, nil
	case err == nil && got == 1 && resumed:
		return nil, fmt.Errorf("run %s: %w", rec.Event.Run, ErrBegunAgain)
	case err == nil && got > due:
		err = fmt.Errorf("event %d follows event %d", got, due-1)
		b.Store.SetAside(ctx, runStream, msg, err)
		return []Record{damaged(rec.Event, got-1, msg.Seq-1, err), rec}, nil
	case err == nil:
		err = fmt.Errorf("event %d stands where %d should", got, due)
	case !errors.Is(err, ErrUnreadable):
		return nil, err
	}
	if b.Store.SetAside(ctx, runStream, msg, err); stray(msg) || last.Seq > 0 && last.Event.Type() == events.TypeRunEnded {
		return nil, nil
	}
	last.Event.Ref, last.Event.Time = RefOfLogged(msg), msg.Time
	return []Record{damaged(last.Event, due, msg.Seq, err)}, nil
}

func damaged(like events.Event, number int, seq uint64, why error) Record {
	like.Sequence, like.Data = events.Sequence{Number: number}, events.LogDamaged{Reason: why.Error()}
	return Record{Event: like, Seq: seq}
}

// lastReadable is [Runs.LastEvent] for a log whose last message is not an event.
func (b *Bus) lastReadable(ctx context.Context, run string) (Record, error) {
	last, failed := Record{}, ErrNotFound
	for rec, err := range b.Runs.Log(ctx, run, Record{}) {
		last, failed = rec, err
	}
	return last, failed
}

// RefOfLogged returns the run that a message of KEEL_RUNS is stored under, whatever its body.
func RefOfLogged(msg Msg) events.Ref {
	run, rest, _ := strings.Cut(strings.TrimPrefix(msg.Subject, logPrefix), ".")
	agent, rest, _ := strings.Cut(rest, ".")
	session, _, _ := strings.Cut(rest, ".")
	return events.Ref{Agent: Unescape(agent), Session: Unescape(session), Run: run}
}
