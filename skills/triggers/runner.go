package triggers

import (
	"cmp"
	"context"
	"encoding/json"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/skills/triggers/internal/source"
)

// waitOnType is the type of the record that reads a wait_on pattern.
const waitOnType = "wait_on"

// Options is what a [Runner] needs. Bus, Deliver, Refresh and Folders are required.
type Options struct {
	Bus *bus.Bus
	// Replicas is for the buckets and the stream that the runner creates.
	Replicas int
	// Logger defaults to [slog.Default].
	Logger *slog.Logger
	// Deliver gives a waiting call its result. It may be called again for a wait that
	// has ended. After an error it is tried again, and later events wait.
	Deliver func(ctx context.Context, w kv.Wait, match kv.Match) error
	// CanRun says why no agent of a name can run a skill. Its events then wait. If it is nil, any can.
	CanRun func(ctx context.Context, agent, skill string) error
	// Broken says why a skill's file is there and cannot be loaded, or returns nil. The trigger of such a skill
	// does not run, and keeps its events for as long as that lasts. It may be nil.
	Broken func(skill string) error
	// Refresh reads the skills and the config, and calls [Runner.Set] if they have changed.
	// It is called concurrently.
	Refresh func()
	// Folders returns those that skills are saved in, the most important first.
	Folders func() []string
}

// Runner runs a process's triggers. It is safe for concurrent use.
type Runner struct {
	options Options
	store   *kv.Store
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	inbox, longRuns oldestStart
	// changed tells the watcher of saves that the skills may be in other folders.
	changed chan struct{}

	mu   sync.Mutex
	jobs map[string]*job
	// checked is the last time at which the skills were known to be as they were set.
	checked time.Time
}

// Start returns a runner with no triggers, and creates its buckets if they are missing. It runs
// until ctx ends or [Runner.Stop].
func Start(ctx context.Context, options Options) (*Runner, error) {
	options.Logger = cmp.Or(options.Logger, slog.Default())
	r := &Runner{options: options, store: kv.New(options.Bus), jobs: map[string]*job{}, changed: make(chan struct{}, 1)}
	if err := r.store.ProvisionTriggers(ctx, options.Replicas); err != nil {
		return nil, err
	}
	requests, err := options.Bus.Requests.Serve(bus.RefreshTriggersSubject, "", func(string, []byte) ([]byte, error) {
		options.Refresh()
		return nil, nil
	})
	if err != nil {
		return nil, err
	}
	r.ctx, r.cancel = context.WithCancel(ctx)
	r.running.Go(func() {
		<-r.ctx.Done()
		draining, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		options.Bus.Requests.Drain(draining, requests)
	})
	if err := r.watchSaves(r.ctx); err != nil {
		options.Logger.Warn("cannot watch the skills' folders, so a saved trigger takes up to a second to arm", "error", err)
	}
	r.running.Go(func() { r.keepCleaningUp(r.ctx) })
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
	if at.After(r.checked) { // Concurrent refreshes may finish in any order.
		r.checked = at
	}
}

// Stop returns once the triggers' leases are given back, so that other processes can take them.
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

// withAwaited adds the subjects of waits that an earlier config allowed.
func (r *Runner) withAwaited(waitOn []string) []string {
	subjects := map[string]string{}
	for change, err := range r.store.WaitChanges(r.ctx, 0) {
		if err != nil {
			r.options.Logger.Warn("cannot list the runs that wait for events", "error", err)
			break
		}
		subjects[change.Key] = change.Value.Subject
		if change.Removed {
			delete(subjects, change.Key)
		}
	}
	for _, subject := range slices.Sorted(maps.Values(subjects)) {
		if !slices.ContainsFunc(waitOn, func(pattern string) bool { return naming.Within(subject, pattern) }) {
			waitOn = append(slices.Clip(waitOn), subject)
		}
	}
	return waitOn
}

// savedAt returns when a skill was saved, given that this was after the time unchanged. Its
// file's time may be older than that, as after a move, or in the future, as on another machine's disk.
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

// NATS drops an event on a subject that no stream holds, so a trigger that was just saved cannot
// wait for the host's next poll of the files. Keel's own publishers ask for a refresh first.
// For any other, the skills' folders are watched.

// captureAhead stores the subjects that were just saved, before the slower work of arming them.
// At a start it must not: a user's stream may be gone for only a moment.
func (r *Runner) captureAhead(wanted map[string]kv.Definition) {
	for id, d := range wanted {
		if j := r.jobs[id]; r.checked.IsZero() || d.Subject == "" || j != nil && j.definition.Subject == d.Subject {
			continue
		}
		_ = source.CaptureAhead(r.ctx, r.options.Bus, d.Subject, r.options.Replicas) // Attaching tries again, and reports.
	}
}

const (
	// maxWatched spares the system's watches, and on macOS its open files.
	maxWatched = 256
	// saveTime lets an editor finish a write, so that no empty file is reported as a broken skill.
	saveTime = 2 * time.Millisecond
)

// watchSaves refreshes as soon as a skill is saved, until ctx ends.
func (r *Runner) watchSaves(ctx context.Context) error {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return err
	}
	r.watchFolders(watcher)
	r.running.Go(func() {
		defer func() { _ = watcher.Close() }() // Nothing is left to do about it.
		for {
			select {
			case <-ctx.Done():
				return
			case <-r.changed:
			case err := <-watcher.Errors:
				r.options.Logger.Debug("lost events of the file system, and any may have been a save", "error", err)
			case e := <-watcher.Events:
				if !maySave(e) {
					continue
				}
			}
			if err := bus.Pause(ctx, saveTime); err != nil {
				return
			}
			// A file that came to a new folder before it was watched has no event.
			for again := true; again && ctx.Err() == nil; {
				discard(watcher.Events)
				r.options.Refresh()
				again = r.watchFolders(watcher)
			}
		}
	})
	return nil
}

// maySave reports whether an event is about a skill's file, or a folder or link that may bring one.
func maySave(e fsnotify.Event) bool {
	if strings.EqualFold(filepath.Base(e.Name), "SKILL.md") {
		return e.Has(fsnotify.Create | fsnotify.Write)
	}
	if !e.Has(fsnotify.Create) {
		return false
	}
	info, err := os.Stat(e.Name)
	return err == nil && info.IsDir()
}

// discard drops the events that are ready, since the next refresh sees all that they tell of.
func discard(events <-chan fsnotify.Event) {
	for {
		select {
		case <-events:
		default:
			return
		}
	}
}

// watchFolders has the watcher follow the skills' folders, and reports whether it added any.
// A folder that cannot be watched is still seen at the host's next poll.
func (r *Runner) watchFolders(watcher *fsnotify.Watcher) (added bool) {
	wanted, watched := r.options.Folders(), watcher.WatchList()
	wanted = wanted[:min(len(wanted), maxWatched)]
	for _, folder := range watched {
		if !slices.Contains(wanted, folder) {
			_ = watcher.Remove(folder) // It may have gone with its folder.
		}
	}
	for _, folder := range wanted {
		if slices.Contains(watched, folder) {
			continue
		}
		if err := watcher.Add(folder); err == nil {
			added = true
		}
	}
	return added
}
