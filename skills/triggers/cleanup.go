package triggers

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills/triggers/internal/batch"
	"github.com/keel-agents/keel/skills/triggers/internal/source"
)

const (
	cleanupEvery = 30 * time.Second
	// keepRemoved is how long a trigger outlasts its removal from a running process.
	// Another process that still has it takes it up in that time, as does an undo.
	keepRemoved = 5 * time.Minute
	// keepUnclaimed is how long it outlasts being found with no process. The one
	// that has it may only be down. It is also how long a removed trigger's batches wait for it.
	keepUnclaimed = 7 * 24 * time.Hour
	// keepEvents is how long Keel's own stream keeps an event that all have read.
	keepEvents = time.Hour
	// keepAwaitable is how long it keeps one that a queued or unfinished run may yet wait for.
	keepAwaitable = 7 * 24 * time.Hour
)

// remove schedules the retirement of a trigger that this process no longer has.
func (r *Runner) remove(ctx context.Context, id string) {
	broken := r.broken(id)
	t, err := r.store.UpdateTrigger(ctx, id, func(t *kv.Trigger) error {
		switch {
		case t.ID == "":
		case broken != nil:
			awaitRepair(t, broken)
		default:
			t.RetireAt = time.Now().Add(keepRemoved)
		}
		return nil
	})
	if err != nil {
		r.options.Logger.Debug("the trigger is left to be found unclaimed", "trigger", id, "error", err)
	}
	if err == nil && broken == nil && t.Type != waitOnType && t.Position.Stream != "" && (t.Waiting > 0 || hasBacklog(ctx, r.options.Bus, t.Position)) {
		r.options.Logger.Warn("a trigger was removed or renamed with events waiting; to keep them, put its skill back within 5 minutes", "trigger", id)
	}
}

func (r *Runner) broken(id string) error {
	if r.options.Broken == nil {
		return nil
	}
	return r.options.Broken(id)
}

// awaitRepair keeps the trigger of a broken skill, so that a slip in an edit loses no event.
func awaitRepair(t *kv.Trigger, broken error) {
	t.RetireAt, t.Problem = time.Time{}, "its events wait until its skill is corrected: "+broken.Error()
}

func (r *Runner) keepCleaningUp(ctx context.Context) {
	for {
		if err := bus.Pause(ctx, cleanupEvery); err != nil {
			return
		}
		err := r.cleanUp(ctx, time.Now())
		if err != nil && ctx.Err() == nil {
			r.options.Logger.Warn("could not clean up the triggers, and will try again", "error", err)
		}
	}
}

// cleanUp retires the triggers that no process has, and lets go of the events that nothing wants.
func (r *Runner) cleanUp(ctx context.Context, now time.Time) error {
	all, err := r.store.Triggers(ctx)
	if err != nil {
		return err
	}
	awaitable, err := r.awaitable(ctx, all, now)
	if err != nil {
		return err
	}
	for _, t := range all {
		if t.Type == waitOnType && source.InUserStream(t.Position) {
			err = errors.Join(err, source.Release(ctx, r.options.Bus, kv.TriggerName(t.ID), t.Position, awaitable.Since))
		}
		err = errors.Join(err, r.retire(ctx, t.ID, now))
	}
	return errors.Join(err, source.Trim(ctx, r.options.Bus, now.Add(-keepEvents), awaitable))
}

// retire removes a trigger that has had no process until its RetireAt, and sets that time if it has none.
func (r *Runner) retire(ctx context.Context, id string, now time.Time) error {
	broken := r.broken(id)
	_, err := r.store.UpdateTrigger(ctx, id, func(t *kv.Trigger) error {
		leased, err := r.options.Bus.Leases.Held(ctx, kv.TriggerName(id))
		switch {
		case err != nil, leased, t.ID == "":
		case broken != nil:
			awaitRepair(t, broken)
		case t.RetireAt.IsZero():
			t.RetireAt = now.Add(keepUnclaimed)
		case now.After(t.RetireAt):
			err = r.dismantle(ctx, t, now)
		}
		return err
	})
	return err
}

// dismantle deletes a trigger's consumer, and then the rest. If events wait in its batches, the rest
// stays for [keepUnclaimed] more, since their own stream may no longer have them.
func (r *Runner) dismantle(ctx context.Context, t *kv.Trigger, now time.Time) error {
	b := r.options.Bus
	if err := source.Detach(ctx, b, kv.TriggerName(t.ID), t.Position); err != nil {
		return err
	}
	waiting, err := batch.Open(ctx, b, t.ID, batch.Rule{})
	if err != nil {
		return err
	}
	t.Batches, t.Waiting = waiting.Waiting()
	if t.Waiting > 0 && t.Position.Stream != "" {
		t.Position, t.SavedAt, t.NextBatch, t.RetireAt = kv.Position{}, time.Time{}, time.Time{}, now.Add(keepUnclaimed)
		return nil
	}
	if t.Waiting > 0 {
		r.options.Logger.Warn("deleting the batches of a trigger whose skill has been gone for a week", "trigger", t.ID, "events", t.Waiting)
	}
	id := t.ID
	*t = kv.Trigger{}
	return batch.Delete(ctx, b, id)
}

// awaitable returns the events that a wait may still look back for: those on the wait_on
// patterns, since the oldest prompt of an unended run, or event in a trigger's backlog or batches.
func (r *Runner) awaitable(ctx context.Context, all []kv.Trigger, now time.Time) (source.Keep, error) {
	var keep source.Keep
	for _, t := range all {
		if t.Type == waitOnType {
			keep.Patterns = append(keep.Patterns, t.Subject)
		}
	}
	if keep.Patterns == nil {
		return keep, nil
	}
	starts := []time.Time{now.Add(-cleanupEvery)} // A prompt may be on its way, and the server has its own clock.
	// The inbox first, since a run gets its record before its prompt leaves.
	queued, queuedErr := r.inbox.oldest(promptStarts(ctx, r.options.Bus))
	long, longErr := r.longRuns.oldest(longRunStarts(ctx, r.options.Bus))
	if err := cmp.Or(queuedErr, longErr); err != nil {
		return keep, err
	}
	starts = append(starts, cmp.Or(queued, now), cmp.Or(long, now))
	for _, t := range all {
		if t.Type == waitOnType || t.Position.Stream == "" {
			continue
		}
		for msg, err := range source.Unread(ctx, r.options.Bus, t.Position) {
			if err == nil { // A user's stream may be gone, which must not stop the trimming of Keel's.
				starts = append(starts, msg.Time)
			}
			break
		}
		if t.Waiting > 0 {
			batched, err := batch.Oldest(ctx, r.options.Bus, t.ID)
			if err != nil {
				return keep, err
			}
			starts = append(starts, cmp.Or(batched.Time, now))
		}
	}
	oldest := slices.MinFunc(starts, time.Time.Compare)
	keep.Since = now.Add(-min(now.Sub(oldest), keepAwaitable))
	return keep, nil
}

// runStart is how far back a run's waits may look, with the sequence of its prompt or its [bus.LongRun].
type runStart struct {
	seq uint64
	at  time.Time
}

// startsAfter yields the starts in a stream after a sequence, in the stream's order.
type startsAfter func(seq uint64) iter.Seq2[runStart, error]

func promptStarts(ctx context.Context, b *bus.Bus) startsAfter {
	return func(seq uint64) iter.Seq2[runStart, error] {
		return func(yield func(runStart, error) bool) {
			for q, err := range b.Inbox.List(ctx, "", seq+1) {
				if !yield(runStart{q.Seq, q.Since()}, err) {
					return
				}
			}
		}
	}
}

func longRunStarts(ctx context.Context, b *bus.Bus) startsAfter {
	return func(seq uint64) iter.Seq2[runStart, error] {
		return func(yield func(runStart, error) bool) {
			for run, err := range b.Inbox.LongRuns(ctx, seq) {
				if !yield(runStart{run.Seq, run.Since}, err) {
					return
				}
			}
		}
	}
}

// oldestStart tracks the earliest [runStart] in a stream. That does not follow the stream's
// order, since a trigger's prompt can be for an old event. It reads each message once.
type oldestStart struct {
	mu   sync.Mutex
	read uint64
	// candidates has each start that is earlier than all behind it, so both fields ascend.
	candidates []runStart
}

// oldest returns the earliest time, or zero for an empty stream. A message that has left
// counts until those before it have, which only keeps more.
func (s *oldestStart) oldest(after startsAfter) (time.Time, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var front uint64
	for start, err := range after(0) {
		if err != nil {
			return time.Time{}, err
		}
		front = start.seq
		break
	}
	if front == 0 {
		s.read, s.candidates = 0, nil
		return time.Time{}, nil
	}
	for start, err := range after(s.read) {
		if err != nil {
			return time.Time{}, err
		}
		s.add(start)
	}
	for _, candidate := range s.candidates {
		if candidate.seq >= front {
			return candidate.at, nil
		}
		s.candidates = s.candidates[1:]
	}
	return time.Time{}, nil
}

func (s *oldestStart) add(start runStart) {
	kept := len(s.candidates)
	for kept > 0 && !s.candidates[kept-1].at.Before(start.at) {
		kept--
	}
	s.candidates, s.read = append(s.candidates[:kept], start), start.seq
}
