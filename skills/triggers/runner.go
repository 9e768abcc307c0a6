// Package triggers turns events and the ticks of schedules into prompts, and ends
// the waits of wait_for_event.
//
// Each trigger has one record, which all processes share: its definition, its place
// in its stream, and its counts. The process that holds its lease reads on from
// that place, stores each prompt before it looks at the next event, and then moves
// the place. A prompt's id comes from its event and a session runs each id once, so
// whoever reads a stretch again, after a crash or as a rival, changes neither the
// runs nor their order.
package triggers

import (
	"cmp"
	"context"
	"encoding/json"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
)

// waitOnType is the type of the record that reads a wait_on pattern.
const waitOnType = "wait_on"

// Options is what a [Runner] needs.
type Options struct {
	Bus *bus.Bus
	// Replicas is for the buckets and the stream that the runner creates.
	Replicas int
	Logger   *slog.Logger
	// Deliver gives a waiting call its result. It may be called again for a wait that
	// has ended. After an error it is tried again, and later events wait.
	Deliver func(ctx context.Context, w Wait, match Match) error
	// CanRun says why no agent of a name can run a skill. Its events then wait. If it is nil, any can.
	CanRun func(ctx context.Context, agent, skill string) error
	// Refresh reads the skills and the config, and calls [Runner.Set] if they have changed.
	Refresh func()
	// Folders returns those that skills are saved in, the most important first.
	Folders func() []string
}

// Runner runs a process's triggers. It is safe for concurrent use.
type Runner struct {
	options   Options
	store     *kv.Store
	ctx       context.Context
	cancel    context.CancelFunc
	running   sync.WaitGroup
	refresher refresher
	inbox     inboxStarts
	// changed tells the watcher of saves that the skills may be in other folders.
	changed chan struct{}

	mu   sync.Mutex
	jobs map[string]*job
	// checked is the last time at which the skills were known to be as they were set.
	checked time.Time
}

// Start returns a runner with no triggers. It runs until ctx ends or [Runner.Stop].
func Start(ctx context.Context, options Options) (*Runner, error) {
	options.Logger = cmp.Or(options.Logger, slog.Default())
	r := &Runner{options: options, store: kv.New(options.Bus), jobs: map[string]*job{}, changed: make(chan struct{}, 1)}
	if err := r.store.ProvisionTriggers(ctx, options.Replicas); err != nil {
		return nil, err
	}
	r.refresher.run = options.Refresh
	requests, err := options.Bus.Sources.ServeRefreshes(r.refresher.refresh)
	if err != nil {
		return nil, err
	}
	r.ctx, r.cancel = context.WithCancel(ctx)
	r.running.Go(func() {
		<-r.ctx.Done()
		draining, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		options.Bus.Drain(draining, requests)
	})
	if err := r.watchSaves(r.ctx); err != nil {
		options.Logger.Warn("cannot watch the skills' folders, so a saved trigger takes up to a second to arm", "error", err)
	}
	r.running.Go(func() { r.keepTidy(r.ctx) })
	return r, nil
}

// Set replaces the skills whose triggers run, and the patterns that runs may wait
// on. No event that is published after it returns is missed. A trigger that cannot
// attach is logged, shows why in its status, and is tried again.
func (r *Runner) Set(all []skills.Skill, waitOn []string) {
	wanted := definitions(all, r.withAwaited(waitOn))
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ctx.Err() != nil {
		return
	}
	r.captureAhead(wanted)
	for id, j := range r.jobs {
		definition, stays := wanted[id]
		if definition == j.definition {
			continue
		}
		j.stop()
		delete(r.jobs, id)
		if !stays {
			r.remove(r.ctx, id)
		}
	}
	for id, definition := range wanted {
		if r.jobs[id] == nil {
			r.jobs[id] = r.startJob(id, definition, savedAt(all, id, r.checked))
		}
	}
	select {
	case r.changed <- struct{}{}:
	default:
	}
}

// Checked says that the skills were still as they were last set at a time. A trigger
// that is set later was saved since then, and takes what its stream has stored since it was.
func (r *Runner) Checked(at time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.checked = at
}

// withAwaited adds the subjects of waits that an earlier config allowed.
func (r *Runner) withAwaited(waitOn []string) []string {
	subjects := map[string]string{}
	for change, err := range r.store.WaitChanges(r.ctx, 0) {
		if err != nil {
			r.options.Logger.Warn("cannot list the runs that wait for events", "error", err)
			break
		}
		if subjects[change.Key] = change.Value.Subject; change.Removed {
			delete(subjects, change.Key)
		}
	}
	for _, subject := range slices.Sorted(maps.Values(subjects)) {
		if !slices.ContainsFunc(waitOn, func(pattern string) bool { return bus.Within(subject, pattern) }) {
			waitOn = append(slices.Clip(waitOn), subject)
		}
	}
	return waitOn
}

// savedAt returns when a skill was saved that was not yet so at a time. Its file's
// time may be older than that, as after a move, or in the future, as on another machine's disk.
func savedAt(all []skills.Skill, id string, unchanged time.Time) time.Time {
	i := slices.IndexFunc(all, func(s skills.Skill) bool { return s.ID == id })
	if i < 0 || unchanged.IsZero() {
		return time.Time{}
	}
	if all[i].Path == "" {
		return time.Time{} // It is from Go, and is armed before the call that adds it returns.
	}
	info, err := os.Stat(all[i].Path)
	if err != nil || info.ModTime().Before(unchanged) || info.ModTime().After(time.Now()) {
		return unchanged
	}
	return info.ModTime()
}

// Stop hands the triggers to other processes, and returns once they are let go.
func (r *Runner) Stop() {
	r.cancel()
	// A Set that is under way may still start jobs. The lock is not held longer, since a refresh may wait for it.
	r.mu.Lock()
	clear(r.jobs)
	r.mu.Unlock()
	r.running.Wait()
}

func definitions(all []skills.Skill, waitOn []string) map[string]kv.Definition {
	byID := map[string]kv.Definition{}
	for _, skill := range all {
		if t := skill.Trigger; t.Type == skills.TriggerEvent || t.Type == skills.TriggerSchedule {
			source, _ := json.Marshal(t) // State that is not JSON leaves it empty, which fails to compile.
			byID[skill.ID] = kv.Definition{
				Type: string(t.Type), Subject: t.Event, Cron: t.Cron, Agent: cmp.Or(t.Agent, events.DefaultAgent), Source: string(source),
			}
		}
	}
	for _, pattern := range waitOn {
		byID[waitOnType+":"+pattern] = kv.Definition{Type: waitOnType, Subject: pattern}
	}
	return byID
}
