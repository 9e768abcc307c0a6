package triggers

import (
	"cmp"
	"context"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
)

// schedule sets the trigger's first tick, unless it has one.
func (j *job) schedule(ctx context.Context, d kv.Definition, f *firer) (run func(context.Context) error, err error) {
	t, err := j.update(ctx, d, func(t *kv.Trigger) error {
		if t.NextTick.IsZero() {
			t.NextTick = f.trigger.Schedule.Next(cmp.Or(t.SavedAt, time.Now()))
		}
		old := t.Place // It may have been a trigger on events.
		t.Place, t.Problem = bus.Place{}, ""
		return j.Bus.Sources.Detach(ctx, kv.TriggerName(j.id), old)
	})
	return func(ctx context.Context) error { return j.tick(ctx, t, f) }, err
}

// tick fires each tick that is due. The next is counted from the present, so that
// all the ticks of a downtime or a pause are one.
func (j *job) tick(ctx context.Context, t kv.Trigger, f *firer) (err error) {
	for {
		wait := retry
		if t, err = j.advance(ctx, t, t.Progress); err != nil {
			return err
		}
		if !t.Paused {
			wait = time.Until(t.NextTick)
		}
		if wait <= 0 {
			progress := t.Progress
			if wait, err = f.take(ctx, tickEvent(j.id, t.NextTick, f.trigger.Zone), &progress); err != nil {
				return err
			}
			if wait == 0 {
				progress.NextTick = f.trigger.Schedule.Next(time.Now())
			}
			if progress != t.Progress {
				if t, err = j.advance(ctx, t, progress); err != nil {
					return err
				}
			}
		}
		if err := bus.Pause(ctx, min(wait, retry)); err != nil {
			return err
		}
	}
}

// sameSchedule reports whether an edit leaves the next tick as it is.
func sameSchedule(a, b kv.Definition) bool {
	before, _ := parse(a) // What cannot be read has no schedule.
	after, _ := parse(b)
	return before.Cron == after.Cron && before.Timezone == after.Timezone
}
