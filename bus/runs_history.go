package bus

import (
	"context"
	"iter"
	"time"

	"github.com/keel-agents/keel/internal/iterate"
)

// clockSkew is how far apart the clocks of two streams' leaders are taken to be at most.
const clockSkew = time.Minute

// History yields the logged messages of all runs after one, or all after the zero Msg, up to the
// last that was stored when it began. Only the Seq and Time of after are used.
//
// Each run's messages come in order, and so do all that are still in [RunStream]. Those that are
// only in the archive come run by run, with [Msg.Sealed] set. So a caller that stops early may go
// on after the last message that was not sealed, and otherwise after the highest sequence.
func (r *Runs) History(ctx context.Context, after Msg) iter.Seq2[Msg, error] {
	return iterate.Over(func(emit func(Msg) error) error {
		end, err := r.streams.end(ctx, RunStream, ">")
		if err != nil {
			return err
		}
		h := &history{runs: r, at: after, end: end.Seq, emit: emit}
		for more := true; more && err == nil; {
			more, err = h.readLog(ctx)
		}
		return err
	})
}

// AllEvents is all of [Runs.History], decoded. It skips what is corrupt or no part of a log.
func (r *Runs) AllEvents(ctx context.Context) iter.Seq2[Record, error] {
	return r.records(ctx, RunStream, iterate.Over(func(emit func(Msg) error) error {
		for msg, err := range r.History(ctx, Msg{}) {
			void := false
			if err == nil && !msg.Sealed {
				void, err = r.IsVoid(ctx, msg)
			}
			if err == nil && !void {
				err = emit(msg)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}))
}

// history is a cursor in all that was ever logged.
type history struct {
	runs *Runs
	at   Msg
	end  uint64
	emit func(Msg) error
}

// readLog reads on to the end, or until it has had to turn to the archive.
func (h *history) readLog(ctx context.Context) (more bool, _ error) {
	if h.at.Seq >= h.end {
		return false, nil
	}
	for msg, err := range h.runs.streams.Scan(ctx, RunStream, ">", h.at.Seq) {
		if err != nil {
			return false, err
		}
		if msg.Seq > h.at.Seq+1 {
			// A replica may have trimmed what its leader has yet to, and the gap would then pass for an erasure.
			next, err := h.runs.streams.Next(ctx, RunStream, ">", h.at.Seq+1)
			if err != nil || next.Seq < msg.Seq {
				return true, ignoreNotFound(err)
			}
			trimmed, err := h.readTrimmed(ctx)
			if trimmed || err != nil {
				return true, err
			}
		}
		if msg.Seq > h.end {
			return false, nil
		}
		h.at = msg
		if err := h.emit(msg); err != nil || msg.Seq == h.end {
			return false, err
		}
	}
	return h.readTrimmed(ctx)
}

// readTrimmed reads on in the archive, if the message after the cursor has been trimmed.
func (h *history) readTrimmed(ctx context.Context) (trimmed bool, _ error) {
	a, after := h.runs.archive, h.at.Seq
	log, err := a.streams.Info(ctx, RunStream)
	if err != nil || log.State.FirstSeq <= after+1 {
		return false, err
	}
	done, err := a.checkpoint(ctx)
	upTo := min(done.Streams[RunStream].UpTo, log.State.FirstSeq-1, h.end)
	if err != nil || upTo <= after {
		return false, err
	}
	from, err := a.positionAt(ctx, h.at.Time.Add(-clockSkew), done.End)
	if err != nil {
		return false, err
	}
	for rec, err := range a.scan(ctx, anyRun, from, done.End) {
		if err != nil {
			return false, err
		}
		for _, msg := range rec.messages() {
			if msg.Seq <= after || msg.Seq > upTo {
				continue
			}
			if msg.Seq > h.at.Seq {
				h.at = msg
			}
			if err := h.emit(msg); err != nil {
				return false, err
			}
		}
	}
	h.at.Seq = upTo
	return true, nil
}
