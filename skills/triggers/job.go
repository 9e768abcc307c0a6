package triggers

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/skills/internal/trigger"
	"github.com/keel-agents/keel/skills/triggers/internal/batch"
	"github.com/keel-agents/keel/skills/triggers/internal/source"
)

const (
	// poll is how often a job that must wait looks at its lease or its record.
	poll = 250 * time.Millisecond
	// retry is the pause after a failure.
	retry = time.Second
)

// errChanged means that someone else edited or advanced a trigger, so its job must begin again.
var errChanged = errors.New("the trigger has changed")

// job is one trigger in one process. It runs the definition in the record, which is the last that
// any process declared, so processes whose skills differ do not keep overwriting each other.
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
	// agentProblem is why its agent could not run its skill, as of agentChecked.
	agentProblem string
	agentChecked time.Time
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
			err := j.Bus.Leases.With(ctx, kv.TriggerName(id), j.lead)
			if err != nil && !errors.Is(err, bus.ErrConflict) {
				j.log.Debug("no lease", "error", err)
			}
			if err := bus.Pause(ctx, poll); err != nil {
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
			if addsBatch(t.Definition, j.definition) && !t.Paused {
				t.BatchAdded = time.Now()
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
		err = j.declare(ctx)
		if err == nil {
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
	spec, err := parse(t.Definition)
	if err != nil {
		return nil, err
	}
	compiled, key, err := trigger.Compile(trigger.Spec[skills.TriggerType](spec))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", key, err)
	}
	f := &firer{bus: j.Bus, store: j.store, canRun: j.CanRun, skill: j.id, trigger: compiled, rate: rateOf(compiled.PerMinute)}
	if compiled.Schedule != nil {
		return j.schedule(ctx, t.Definition, f)
	}
	run, err = j.attach(ctx, t.Definition, f)
	if err == nil && compiled.Batch != nil { // Second, since a subject is not stored until it is attached.
		err = batch.Provision(ctx, j.Bus, j.Replicas)
	}
	return run, err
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
	j.checkAgent(ctx, from.Definition)
	return j.update(ctx, from.Definition, func(t *kv.Trigger) error {
		moved := t.Position.Seq != from.Position.Seq || !t.Position.SameStream(from.Position)
		if moved || !t.NextTick.Equal(from.NextTick) || t.LastBatch != from.LastBatch {
			return errChanged
		}
		t.Problem = j.agentProblem
		if to != from.Progress {
			t.Progress, j.reported = to, ""
		}
		return nil
	})
}

// checkAgent updates agentProblem, so that a trigger which can start no run says so before its first event.
func (j *job) checkAgent(ctx context.Context, d kv.Definition) {
	if j.CanRun == nil || d.Type == waitOnType || time.Since(j.agentChecked) < retry {
		return
	}
	j.agentProblem, j.agentChecked = "", time.Now()
	if err := j.CanRun(ctx, d.Agent, j.id); err != nil {
		j.agentProblem = err.Error()
	}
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

// schedule sets the trigger's first tick, unless it has one.
func (j *job) schedule(ctx context.Context, d kv.Definition, f *firer) (run func(context.Context) error, err error) {
	t, err := j.update(ctx, d, func(t *kv.Trigger) error {
		if t.NextTick.IsZero() {
			t.NextTick = f.trigger.Schedule.Next(cmp.Or(t.SavedAt, time.Now()))
		}
		old := t.Position // It may have been a trigger on events.
		t.Position, t.Problem = kv.Position{}, ""
		return source.Detach(ctx, j.Bus, kv.TriggerName(j.id), old)
	})
	return func(ctx context.Context) error { return j.tick(ctx, t, f) }, err
}

// tick fires each tick that is due. The next is counted from the present, so that
// all the ticks of a downtime or a pause are one.
func (j *job) tick(ctx context.Context, t kv.Trigger, f *firer) error {
	batches, err := j.openBatches(ctx, f)
	if batches != nil { // It was a trigger on events, and some may still wait.
		t, err = batches.fireClosed(ctx, t)
	}
	if err != nil {
		return err
	}
	for {
		wait := retry
		t, err = j.advance(ctx, t, t.Progress)
		if err != nil {
			return err
		}
		if !t.Paused {
			wait = time.Until(t.NextTick)
		}
		if wait <= 0 {
			progress := t.Progress
			wait, err = f.take(ctx, tickEvent(j.id, t.NextTick, f.trigger.Zone), &progress)
			if err != nil {
				return err
			}
			if wait == 0 {
				progress.NextTick = f.trigger.Schedule.Next(time.Now())
			}
			if progress != t.Progress {
				t, err = j.advance(ctx, t, progress)
				if err != nil {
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

// addsBatch reports whether an edit gives a batch to a trigger that started a run for each event.
func addsBatch(a, b kv.Definition) bool {
	before, _ := parse(a) // What cannot be read has no type.
	after, _ := parse(b)
	return before.Type == skills.TriggerEvent && before.Batch == nil && after.Batch != nil
}

// streamGrace is how long a user's stream may be gone before Keel stores its
// subjects itself, which would keep the user from creating it again.
const streamGrace = time.Minute

// attach finds the trigger's position and makes sure of its consumer.
func (j *job) attach(ctx context.Context, d kv.Definition, to sink) (run func(context.Context) error, err error) {
	t, err := j.update(ctx, d, func(t *kv.Trigger) error { return j.locate(ctx, t, to) })
	if err != nil {
		return nil, err
	}
	if !t.StreamLost.IsZero() {
		return nil, fmt.Errorf("the stream %s no longer holds %s; unless a stream does within a minute, Keel stores it in %s",
			t.Position.Stream, t.Subject, bus.EventStream)
	}
	reader, err := source.Attach(ctx, j.Bus, kv.TriggerName(j.id), t.Position)
	if err != nil {
		return nil, err
	}
	if t.Type == waitOnType && source.InUserStream(t.Position) {
		// A stream may allow no more consumers, and the waits under way must still end.
		if err := source.Retain(ctx, j.Bus, kv.TriggerName(j.id), t.Position); err != nil {
			j.log.Warn("the stream may drop an event before a run comes to wait for it", "error", err)
		}
	}
	_, err = j.update(ctx, d, func(t *kv.Trigger) error { t.Problem = ""; return nil })
	return func(ctx context.Context) error { return j.read(ctx, t, reader, to) }, err
}

// read runs a trigger on events until it changes or something fails.
func (j *job) read(ctx context.Context, t kv.Trigger, reader *source.Reader, to sink) error {
	ctx, endPull := context.WithCancel(ctx)
	defer endPull()
	defer reader.Close()
	if f, isSkill := to.(*firer); isSkill {
		batches, err := j.openBatches(ctx, f)
		if err != nil {
			return err
		}
		if batches != nil {
			return batches.feed(ctx, t, reader)
		}
	}
	return j.feed(ctx, t, reader, to)
}

// feed passes events to a sink, and stores how far it has got.
func (j *job) feed(ctx context.Context, t kv.Trigger, reader *source.Reader, to sink) (err error) {
	var backlog []bus.Msg
	for {
		if len(backlog) == 0 {
			backlog, err = reader.Next(ctx)
			if err != nil {
				return err
			}
		}
		checked := time.Now()
		// Read after the events, so that an edit or a pause applies to all that were published after it.
		t, err = j.advance(ctx, t, t.Progress)
		if err != nil {
			return err
		}
		if err := to.refresh(ctx); err != nil {
			return err
		}
		progress, delay := t.Progress, poll
		var failed error
		if !t.Paused {
			backlog, delay, failed = pass(ctx, backlog, to, &progress, checked)
		}
		if progress != t.Progress {
			t, err = j.advance(ctx, t, progress)
			if err != nil {
				return err
			}
		}
		reader.Ack(t.Position)
		ended := bus.Pause(ctx, min(delay, poll))
		if err := cmp.Or(failed, ended); err != nil {
			return err
		}
	}
}

// pass gives a sink at least one event, and more until shortly after the trigger's record was checked.
// So a process that was frozen takes only one by a definition that is out of date. It returns the rest.
func pass(ctx context.Context, msgs []bus.Msg, to sink, p *kv.Progress, checked time.Time) (rest []bus.Msg, delay time.Duration, err error) {
	for first := true; len(msgs) > 0 && (first || time.Since(checked) < poll); first, msgs = false, msgs[1:] {
		msg := msgs[0]
		delay, err = to.take(ctx, readEvent(p.Position.Stream, msg), p)
		if delay > 0 || err != nil {
			break
		}
		p.Position.Seq, p.Position.Time = msg.Seq, msg.Time
	}
	return msgs, delay, err
}
