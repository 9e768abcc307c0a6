package host

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/skills"
)

// watchEvery is how soon an edit is noticed when no prompt comes to look.
const watchEvery = time.Second

// settings is keel.yaml and .env as they were read.
type settings struct {
	file *config.File
	env  config.Env
}

func readSettings(path string) (s settings, err error) {
	s.file = &config.File{}
	if s.env, err = config.LoadEnv(config.EnvFile(path)); err == nil && path != "" {
		s.file, err = config.Load(path, s.env)
	}
	return s, err
}

// contents is what the two files hold. Their times would miss an edit within one tick of the clock.
func contents(path string) [2]string {
	file, _ := os.ReadFile(path) // One that cannot be read is empty here, and an error when it is loaded.
	env, _ := os.ReadFile(config.EnvFile(path))
	return [2]string{string(file), string(env)}
}

// reload takes up an edit to the config or .env. A broken one is reported once,
// and changes nothing.
func (h *Host) reload() {
	h.reloading.Lock()
	defer h.reloading.Unlock()
	before, now := h.seen, contents(h.opts.Config)
	if now == before {
		return
	}
	h.seen = now
	next, err := readSettings(h.opts.Config)
	if err == nil && strings.TrimSpace(now[0]) == "" && len(h.settings.file.Agents) > 0 {
		// As an editor leaves it for a moment. It would mean the default agent, which may use everything.
		err = errors.New(h.opts.Config + " is empty")
	}
	if err == nil {
		err = h.apply(context.Background(), next)
	}
	if err != nil {
		h.log.Error("the config is not reloaded, and the last good one stays", "error", err)
		return
	}
	h.log.Info("reloaded the config")
	if err := h.worker.Refresh(); err != nil {
		h.log.Debug("the worker takes up the config at its next refresh", "error", err)
	}
}

// watch keeps an idle host, and its triggers, in step with the files.
func (h *Host) watch(ctx context.Context) {
	for bus.Pause(ctx, watchEvery) == nil {
		h.reload()
		h.skills.Refresh()
		h.setTriggers()
	}
}

func (h *Host) setTriggers() {
	if h.triggers == nil {
		return
	}
	index, waitOn := h.skills.Snapshot(), []string(nil)
	for _, agent := range h.Agents() {
		waitOn = append(waitOn, agent.WaitOn...)
	}
	if index != h.armed.index || !slices.Equal(waitOn, h.armed.waitOn) {
		h.armed.index, h.armed.waitOn = index, waitOn
		h.triggers.Set(index.Find(skills.Query{}), waitOn)
	}
}
