package triggers

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
)

// NATS drops an event on a subject that no stream holds, so a trigger that was just
// saved cannot wait for the host's next look at the files. Keel's own publishers ask
// for a refresh first. For any other, the skills' folders are watched.

const (
	// maxWatched spares the system's watches, and on macOS its open files.
	maxWatched = 256
	// saveTime lets an editor finish a write, so that no empty file is reported as a broken skill.
	saveTime = 2 * time.Millisecond
)

// refresher lets callers that wait together share one refresh.
type refresher struct {
	run   func()
	mu    sync.Mutex
	begun atomic.Uint64
}

// refresh returns once one that began after the call is done.
func (r *refresher) refresh() {
	before := r.begun.Load()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.begun.CompareAndSwap(before, before+1) {
		r.run()
	}
}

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
			if bus.Pause(ctx, saveTime) != nil {
				return
			}
			// A file that came to a new folder before it was watched has no event.
			for again := true; again && ctx.Err() == nil; again = r.watchFolders(watcher) {
				discard(watcher.Events)
				r.refresher.refresh()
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
// A folder that cannot be watched is still seen at the host's next look.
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

// captureAhead stores the subjects that were just saved, before the slower work of arming them.
// At a start it must not: a user's stream may be gone for only a moment.
func (r *Runner) captureAhead(wanted map[string]kv.Definition) {
	for id, d := range wanted {
		if j := r.jobs[id]; r.checked.IsZero() || d.Subject == "" || j != nil && j.definition.Subject == d.Subject {
			continue
		}
		_ = r.options.Bus.Sources.CaptureAhead(r.ctx, d.Subject, r.options.Replicas) // Attaching tries again, and reports.
	}
}
