package bus

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/iterate"
	"github.com/keel-agents/keel/internal/naming"
)

// Trimmed yields the logged messages that match filter and have left [RunStream], in that stream's
// order. It is for a reader that has no consumer there, or had none for a while. They come after
// after.Seq, were stored at or after after.Time, and unless until is zero, before until.
//
// It reads every run that was sealed in that span, whatever the filter.
func (r *Runs) Trimmed(ctx context.Context, filter string, after Msg, until time.Time) iter.Seq2[Msg, error] {
	return iterate.Over(func(emit func(Msg) error) error {
		info, err := r.streams.Info(ctx, RunStream)
		if err != nil {
			return fmt.Errorf("look at the stream %s: %w", RunStream, err)
		}
		log := info.State
		if log.FirstSeq <= after.Seq+1 || log.Msgs > 0 && log.FirstTime.Before(after.Time) {
			return nil
		}
		done, err := r.archive.checkpoint(ctx)
		if err != nil || done.End == 0 {
			return err
		}
		from, err := r.archive.positionAt(ctx, after.Time.Add(-clockSkew), done.End)
		if err != nil {
			return err
		}
		beyond := func(msg Msg) bool { return msg.Seq >= log.FirstSeq || !until.IsZero() && !msg.Time.Before(until) }
		var buffer reorderBuffer
		for rec, err := range r.archive.scan(ctx, anyRun, from, done.End) {
			if err != nil {
				return err
			}
			msgs := rec.messages()
			// Runs are sealed in the order of their first messages, so no later record has anything before a start.
			if start := msgs[0]; isType(start.Subject, events.TypeRunStarted) {
				if beyond(start) {
					break
				}
				if err := buffer.flushBefore(start.Seq, emit); err != nil {
					return err
				}
			}
			for _, msg := range msgs {
				if msg.Seq > after.Seq && !msg.Time.Before(after.Time) && !beyond(msg) && naming.Within(msg.Subject, filter) {
					buffer.add(msg)
				}
			}
			if err := buffer.flushExcess(emit); err != nil {
				return err
			}
		}
		return buffer.flushBefore(log.FirstSeq, emit)
	})
}

// reorderBuffer holds messages, by sequence, until no earlier one can come.
type reorderBuffer struct {
	msgs  []Msg
	bytes int
}

func (b *reorderBuffer) add(msg Msg) {
	i, _ := slices.BinarySearchFunc(b.msgs, msg.Seq, func(m Msg, seq uint64) int { return cmp.Compare(m.Seq, seq) })
	b.msgs, b.bytes = slices.Insert(b.msgs, i, msg), b.bytes+len(msg.Data)
}

func (b *reorderBuffer) flushBefore(seq uint64, emit func(Msg) error) error {
	return b.flushWhile(func() bool { return b.msgs[0].Seq < seq }, emit)
}

// flushExcess bounds the buffer where no run starts for a long while. What it keeps is more than two
// passes of a sealer hold, so the records that are still to come begin after what it lets go.
func (b *reorderBuffer) flushExcess(emit func(Msg) error) error {
	return b.flushWhile(func() bool { return b.bytes > 4*passBytes }, emit)
}

func (b *reorderBuffer) flushWhile(ready func() bool, emit func(Msg) error) error {
	for len(b.msgs) > 0 && ready() {
		msg := b.msgs[0]
		b.msgs, b.bytes = b.msgs[1:], b.bytes-len(msg.Data)
		if err := emit(msg); err != nil {
			return err
		}
	}
	return nil
}
