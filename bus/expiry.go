package bus

import (
	"context"
	"errors"
	"iter"
	"time"

	"github.com/keel-agents/keel/events"
)

// EndsBefore yields each run.ended that was stored before a time, oldest first.
// It reads no payload, so the event's data may be missing.
func (r Runs) EndsBefore(ctx context.Context, before time.Time) iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		for msg, err := range r.bus.Walk(ctx, runStream, logPrefix+"*.*.*."+string(events.TypeRunEnded), 0) {
			if err == nil && !msg.Time.Before(before) {
				return
			}
			rec := Record{Seq: msg.Seq}
			if err == nil && (rec.Event.UnmarshalJSON(msg.Data) != nil || rec.Event.Run != runOf(msg.Subject)) {
				continue // It is no proof that the run has ended.
			}
			if !yield(rec, err) {
				return
			}
		}
	}
}

// EraseUpTo removes the prompts of ref's session up to a sequence.
func (in Inbox) EraseUpTo(ctx context.Context, ref events.Ref, seq uint64) error {
	if _, err := in.bus.Last(ctx, promptStream, inboxSubject(ref)); errors.Is(err, ErrNotFound) {
		return nil
	}
	return in.bus.PurgeBefore(ctx, promptStream, inboxSubject(ref), seq+1)
}
