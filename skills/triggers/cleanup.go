package triggers

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills/triggers/internal/source"
)

const (
	cleanupEvery = 30 * time.Second
	// keepRemoved is how long a trigger outlasts its removal from a running process.
	// Another process that still has it takes it up in that time, as does an undo.
	keepRemoved = 5 * time.Minute
	// keepUnclaimed is how long it outlasts being found with no process. The one
	// that has it may only be down.
	keepUnclaimed = 7 * 24 * time.Hour
	// keepEvents is how long Keel's own stream keeps an event that all have read.
	keepEvents = time.Hour
	// keepAwaitable is how long it keeps one that a queued or unfinished run may yet wait for.
	keepAwaitable = 7 * 24 * time.Hour
)

// remove schedules the retirement of a trigger that this process no longer has.
func (r *Runner) remove(ctx context.Context, id string) {
	t, err := r.store.UpdateTrigger(ctx, id, func(t *kv.Trigger) error {
		if t.ID != "" {
			t.RetireAt = time.Now().Add(keepRemoved)
		}
		return nil
	})
	if err != nil {
		r.options.Logger.Debug("the trigger is left to be found unclaimed", "trigger", id, "error", err)
	}
	if err == nil && t.Type != waitOnType && t.Position.Stream != "" && hasBacklog(ctx, r.options.Bus, t.Position) {
		r.options.Logger.Warn("a trigger was removed or renamed with events waiting; to keep them, put its skill back within 5 minutes", "trigger", id)
	}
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
	name := kv.TriggerName(id)
	_, err := r.store.UpdateTrigger(ctx, id, func(t *kv.Trigger) error {
		leased, err := r.store.Leased(ctx, name)
		switch {
		case err != nil, leased, t.ID == "":
		case t.RetireAt.IsZero():
			t.RetireAt = now.Add(keepUnclaimed)
		case now.After(t.RetireAt):
			err = source.Detach(ctx, r.options.Bus, name, t.Position)
			*t = kv.Trigger{}
		}
		return err
	})
	return err
}

// awaitable returns the events that a wait may still look back for: those on the wait_on
// patterns, since the oldest prompt in an inbox or event in a trigger's backlog.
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
	queued, err := r.inbox.oldest(ctx, r.options.Bus)
	if err != nil {
		return keep, err
	}
	starts = append(starts, cmp.Or(queued, now))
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
	}
	oldest := slices.MinFunc(starts, time.Time.Compare)
	keep.Since = now.Add(-min(now.Sub(oldest), keepAwaitable))
	return keep, nil
}

// inboxStarts tracks how far back the waits of the prompts in the inbox may look. That does not follow
// the inbox's order, since a trigger's prompt can be for an old event. It reads each prompt once.
type inboxStarts struct {
	mu   sync.Mutex
	next uint64
	// candidates has each prompt that looks further back than all behind it, so both fields ascend.
	candidates []promptStart
}

type promptStart struct {
	seq uint64
	at  time.Time
}

// oldest returns the earliest such time, or zero for an empty inbox. A prompt that has left
// counts until those before it have, which only keeps more.
func (s *inboxStarts) oldest(ctx context.Context, b *bus.Bus) (time.Time, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var front uint64
	for q, err := range b.Inbox.List(ctx, "", 0) {
		if err != nil {
			return time.Time{}, err
		}
		front = q.Seq
		break
	}
	if front == 0 {
		s.next, s.candidates = 0, nil
		return time.Time{}, nil
	}
	for q, err := range b.Inbox.List(ctx, "", s.next) {
		if err != nil {
			return time.Time{}, err
		}
		s.add(promptStart{seq: q.Seq, at: cmp.Or(cmp.Or(q.Prompt.Trigger, &events.Cause{}).Time, q.Accepted)})
	}
	for _, candidate := range s.candidates {
		if candidate.seq >= front {
			return candidate.at, nil
		}
		s.candidates = s.candidates[1:]
	}
	return time.Time{}, nil
}

func (s *inboxStarts) add(start promptStart) {
	kept := len(s.candidates)
	for kept > 0 && !s.candidates[kept-1].at.Before(start.at) {
		kept--
	}
	s.candidates, s.next = append(s.candidates[:kept], start), start.seq+1
}
