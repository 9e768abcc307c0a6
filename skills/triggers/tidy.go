package triggers

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
)

const (
	tidyEvery = 30 * time.Second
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

// remove lets a trigger go that this process no longer has.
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
	if err == nil && t.Type != waitOnType && t.Place.Stream != "" && hasBacklog(ctx, r.options.Bus, t.Place) {
		r.options.Logger.Warn("a trigger was removed or renamed with events waiting; to keep them, put its skill back within 5 minutes", "trigger", id)
	}
}

func (r *Runner) keepTidy(ctx context.Context) {
	for bus.Pause(ctx, tidyEvery) == nil {
		if err := r.tidy(ctx, time.Now()); err != nil && ctx.Err() == nil {
			r.options.Logger.Warn("could not tidy the triggers, and will try again", "error", err)
		}
	}
}

// tidy retires the triggers that no process has, and lets go of the events that nothing wants.
func (r *Runner) tidy(ctx context.Context, now time.Time) error {
	all, err := r.store.Triggers(ctx)
	if err != nil {
		return err
	}
	awaitable, err := r.awaitable(ctx, all, now)
	if err != nil {
		return err
	}
	for _, t := range all {
		if t.Type == waitOnType && t.Place.InUserStream() {
			err = errors.Join(err, r.options.Bus.Sources.Release(ctx, kv.TriggerName(t.ID), t.Place, awaitable.Since))
		}
		err = errors.Join(err, r.retire(ctx, t.ID, now))
	}
	return errors.Join(err, r.options.Bus.Sources.TrimEvents(ctx, now.Add(-keepEvents), awaitable))
}

// awaitable returns the events that a wait may still look back for: those on the wait_on
// patterns, since the oldest prompt in an inbox or event in a trigger's backlog.
func (r *Runner) awaitable(ctx context.Context, all []kv.Trigger, now time.Time) (bus.Spared, error) {
	var spared bus.Spared
	for _, t := range all {
		if t.Type == waitOnType {
			spared.Patterns = append(spared.Patterns, t.Subject)
		}
	}
	if spared.Patterns == nil {
		return spared, nil
	}
	starts := []time.Time{now.Add(-tidyEvery)} // A prompt may be on its way, and the server has its own clock.
	queued, err := r.inbox.oldest(ctx, r.options.Bus)
	if err != nil {
		return spared, err
	}
	starts = append(starts, cmp.Or(queued, now))
	for _, t := range all {
		if t.Type == waitOnType || t.Place.Stream == "" {
			continue
		}
		for msg, err := range r.options.Bus.Sources.Unread(ctx, t.Place) {
			if err == nil { // A user's stream may be gone, which must not stop the trimming of Keel's.
				starts = append(starts, msg.Time)
			}
			break
		}
	}
	oldest := slices.MinFunc(starts, time.Time.Compare)
	spared.Since = now.Add(-min(now.Sub(oldest), keepAwaitable))
	return spared, nil
}

func (r *Runner) retire(ctx context.Context, id string, now time.Time) error {
	name := kv.TriggerName(id)
	_, err := r.store.UpdateTrigger(ctx, id, func(t *kv.Trigger) error {
		leased, err := r.store.Leased(ctx, name)
		switch {
		case err != nil, leased, t.ID == "":
		case t.RetireAt.IsZero():
			t.RetireAt = now.Add(keepUnclaimed)
		case now.After(t.RetireAt):
			err = r.options.Bus.Sources.Detach(ctx, name, t.Place)
			*t = kv.Trigger{}
		}
		return err
	})
	return err
}
