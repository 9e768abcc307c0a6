// Package hosttest runs agents in Go tests, with no server to start and no key. Begin with [Start].
// For a model that follows a script, see [github.com/keel-agents/keel/providers/scripted].
package hosttest

import (
	"log/slog"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/regress"
)

// UpdateEnv is the environment variable that, unless it is empty, has [Check] accept changes.
const UpdateEnv = "KEEL_TEST_UPDATE"

// Start starts a host that ends with the test. Unless the options say otherwise,
// its store is a temporary folder, and it logs to the test.
func Start(t testing.TB, opts host.Options) *host.Host {
	t.Helper()
	if opts.Data == "" {
		opts.Data, opts.Sync = t.TempDir(), time.Minute
	}
	if opts.Logger == nil {
		opts.Logger = slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	}
	h, err := host.Start(t.Context(), opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := h.Close(); err != nil {
			t.Error(err)
		}
	})
	return h
}

// Run sends a prompt, and returns its run once that has ended.
func Run(t testing.TB, h *host.Host, agent string, p keel.Prompt) keel.Recording {
	t.Helper()
	answer, err := h.Client().Ask(t.Context(), agent, p)
	if err != nil {
		t.Fatal(err)
	}
	recording, err := h.Client().Record(t.Context(), answer.Run)
	if err != nil {
		t.Fatal(err)
	}
	return recording
}

// Check is kctl test for a program's own agents, tools and skills: it fails for each
// saved run, of those that a glob pattern matches, that would now go differently.
// It starts nothing, and calls no model or tool.
func Check(t testing.TB, opts host.Options, pattern string) {
	t.Helper()
	files, _ := filepath.Glob(pattern) // A bad pattern matches nothing.
	if len(files) == 0 {
		t.Fatalf("no saved run matches %s; kctl replay --json saves one", pattern)
	}
	today, err := config.LoadCandidate(config.Sources{
		Path: opts.Config, Workspace: opts.Workspace, Providers: opts.Providers, Models: opts.Models,
		Tools: opts.Tools, MCP: opts.MCP, Agents: opts.Agents, Skills: opts.Skills,
	})
	if err != nil {
		t.Fatal(err)
	}
	for _, file := range files {
		result := regress.Check(file, today, os.Getenv(UpdateEnv) != "")
		if !result.OK {
			t.Errorf("%s%s=1 accepts a change that is meant", result, UpdateEnv)
		}
	}
}
