package triggers

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
)

const (
	// poll is how often a job that must wait looks at its lease or its record.
	poll = 250 * time.Millisecond
	// retry is the pause after a failure.
	retry = time.Second
)

// errChanged means that someone else edited or advanced a trigger, so its job must begin again.
var errChanged = errors.New("the trigger has changed")

// job is one trigger in one process. It runs the definition in the record, which
// is the last that any process set, so processes that differ do not take turns.
type job struct {
	Options
	store      *kv.Store
	id         string
	definition kv.Definition
	// saved is the SavedAt of that definition, until it is declared.
	saved time.Time
	log   *slog.Logger
	stop  func()

	declared bool
	reported string
}

// startJob returns once the first try to attach is over.
func (r *Runner) startJob(id string, definition kv.Definition, saved time.Time) *job {
	ctx, cancel := context.WithCancel(r.ctx)
	stopped := make(chan struct{})
	j := &job{
		Options: r.options, store: r.store, id: id, definition: definition, saved: saved, log: r.options.Logger.With("trigger", id),
		stop: func() { cancel(); <-stopped },
	}
	_, err := j.prepare(ctx)
	j.report(ctx, err)
	r.running.Go(func() {
		defer close(stopped)
		for {
			if !j.declared {
				j.report(ctx, j.declare(ctx))
			}
			if err := j.store.Hold(ctx, kv.TriggerName(id), j.lead); err != nil && !errors.Is(err, bus.ErrConflict) {
				j.log.Debug("no lease", "error", err)
			}
			if bus.Pause(ctx, poll) != nil {
				return
			}
		}
	})
	return j
}

// lead runs the trigger for as long as this process has its lease.
func (j *job) lead(ctx context.Context) {
	for ctx.Err() == nil {
		run, err := j.prepare(ctx)
		if err == nil {
			err = run(ctx)
		}
		if !errors.Is(err, errChanged) {
			j.report(ctx, err)
			_ = bus.Pause(ctx, retry)
		}
	}
}

// declare puts this process's definition in force.
func (j *job) declare(ctx context.Context) error {
	_, err := j.store.UpdateTrigger(ctx, j.id, func(t *kv.Trigger) error {
		if t.Definition != j.definition {
			t.RateSpent, t.SavedAt = time.Time{}, j.saved
			if !sameSchedule(t.Definition, j.definition) {
				t.NextTick = time.Time{}
			}
		}
		t.ID, t.Definition, t.RetireAt = j.id, j.definition, time.Time{}
		return nil
	})
	if err != nil {
		return err
	}
	j.declared, j.saved = true, time.Time{} // A record that is lost later must not begin that far back.
	return nil
}

// prepare attaches the trigger, and returns what runs it until it changes or fails.
func (j *job) prepare(ctx context.Context) (run func(context.Context) error, err error) {
	t, err := j.store.Trigger(ctx, j.id)
	if !j.declared || errors.Is(err, bus.ErrNotFound) {
		if err = j.declare(ctx); err == nil {
			t, err = j.store.Trigger(ctx, j.id)
		}
	}
	if err != nil {
		return nil, err
	}
	if t.Type == waitOnType {
		if err := bus.CheckPattern(t.Subject); err != nil {
			return nil, err
		}
		return j.attach(ctx, t.Definition, &waiters{job: j, pattern: t.Subject, byKey: map[string]waiter{}})
	}
	trigger, err := parse(t.Definition)
	if err != nil {
		return nil, err
	}
	compiled, key, err := skills.CompileTrigger(trigger)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", key, err)
	}
	f := &firer{bus: j.Bus, store: j.store, canRun: j.CanRun, skill: j.id, trigger: compiled, rate: rateOf(compiled.PerMinute)}
	if compiled.Schedule != nil {
		return j.schedule(ctx, t.Definition, f)
	}
	return j.attach(ctx, t.Definition, f)
}

func parse(d kv.Definition) (t skills.Trigger, err error) {
	err = json.Unmarshal([]byte(d.Source), &t)
	return t, err
}

// update changes the record, unless it no longer has the definition that the change was made for.
func (j *job) update(ctx context.Context, d kv.Definition, change func(*kv.Trigger) error) (kv.Trigger, error) {
	return j.store.UpdateTrigger(ctx, j.id, func(t *kv.Trigger) error {
		if t.Definition != d {
			return errChanged
		}
		t.RetireAt = time.Time{}
		return change(t)
	})
}

// advance stores progress that was made from a record, and returns the record as
// it now is. With none made it only reads.
func (j *job) advance(ctx context.Context, from kv.Trigger, to kv.Progress) (kv.Trigger, error) {
	return j.update(ctx, from.Definition, func(t *kv.Trigger) error {
		if t.Place.Seq != from.Place.Seq || !t.Place.SameStream(from.Place) || !t.NextTick.Equal(from.NextTick) {
			return errChanged
		}
		if t.Problem = ""; to != from.Progress {
			t.Progress, j.reported = to, ""
		}
		return nil
	})
}

// report shows why the trigger is not running, and logs each new reason once.
func (j *job) report(ctx context.Context, problem error) {
	if problem == nil || errors.Is(problem, errChanged) || ctx.Err() != nil {
		return
	}
	if problem.Error() != j.reported {
		j.reported = problem.Error()
		j.log.Warn("the trigger is not running, and will be tried again", "error", problem)
	}
	// If NATS is the problem this fails too, and the log is all there is.
	_, _ = j.store.UpdateTrigger(ctx, j.id, func(t *kv.Trigger) error {
		if t.ID != "" {
			t.Problem, t.RetireAt = problem.Error(), time.Time{}
		}
		return nil
	})
}
