package host

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/keel-agents/keel/internal/config"
)

const (
	// watchEvery is how soon an edit is noticed when no prompt comes to look.
	watchEvery = time.Second
	// reloadPatience is how long prompts wait for an MCP server that an edit added.
	reloadPatience = 3 * time.Second
)

// contents is what the two files hold. Their times would miss an edit within one tick of the clock.
func contents(path string) [2]string {
	file, _ := os.ReadFile(path) // One that cannot be read is empty here, and an error when it is loaded.
	env, _ := os.ReadFile(config.EnvFile(path))
	return [2]string{string(file), string(env)}
}

// reload takes up an edit to the config or .env. A broken one is reported once,
// and changes nothing.
func (h *Host) reload() {
	// The worker's first handlers must not wait for the start, which waits for them if it fails.
	if !h.started.Load() {
		return
	}
	h.reloading.Lock()
	defer h.reloading.Unlock()
	before, now := h.seen, contents(h.opts.configPath())
	if h.refusedWith != nil {
		h.skills.Refresh() // A skill that the config names may have come since.
	}
	retry := h.refusedWith != nil && (h.retryFiles || h.refusedWith != h.skills.Snapshot())
	if now == before && !retry || h.closed.Load() {
		return
	}
	h.seen, h.refusedWith, h.retryFiles = now, nil, false
	if h.opts.Config == "" && now[0] != before[0] {
		h.log.Warn("there was no config at the start, so " + config.DefaultPath + " needs a restart")
	}
	next, err := h.inForce.Reread()
	if err == nil && len(next.File.Agents) == 0 && len(h.inForce.File.Agents) > 0 {
		// As an editor leaves it for a moment. It would mean the default agent, which may use everything.
		err = errors.New(h.opts.Config + " has no agents any more; restart if that is meant")
	}
	if err == nil {
		err = h.reapply(next)
	}
	if err != nil {
		h.refusedWith = h.skills.Snapshot()
		h.log.Error("the config is not reloaded, and the last good one stays", "error", err)
		return
	}
	h.log.Info("reloaded the config")
}

// change applies an edit to the parts from Go.
func (h *Host) change(edit func(*config.Parts) error) error {
	h.reload() // It is judged with the files as they are now.
	defer h.rearm()
	h.reloading.Lock()
	defer h.reloading.Unlock()
	if h.closed.Load() {
		return ErrClosed
	}
	next := h.inForce
	if err := edit(&next.Parts); err != nil {
		return err
	}
	if err := h.reapply(next); err != nil {
		return err
	}
	h.retryFiles = h.refusedWith != nil
	return nil
}

// reapply is apply for a host that is already at work.
func (h *Host) reapply(next config.Assembly) error {
	ctx, cancel := context.WithTimeout(context.Background(), reloadPatience)
	defer cancel()
	if err := h.apply(ctx, next); err != nil {
		return err
	}
	if err := h.worker.Refresh(); err != nil {
		h.log.Debug("the worker takes up the change at its next refresh", "error", err)
	}
	return nil
}

// assembly returns the one in force.
func (h *Host) assembly() config.Assembly {
	h.reloading.Lock()
	defer h.reloading.Unlock()
	return h.inForce
}

func (h *Host) startWatching(ctx context.Context) error {
	h.started.Store(true)
	ctx, h.stopWatching = context.WithCancel(context.WithoutCancel(ctx))
	h.watching.Go(func() { h.watch(ctx) })
	return nil
}

// watch keeps an idle host, and its triggers, in step with the files.
func (h *Host) watch(ctx context.Context) {
	for changed := h.skills.Changed(); ; {
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-time.After(watchEvery):
		}
		h.reload()
		changed = h.skills.Changed()
		h.rearm()
	}
}
