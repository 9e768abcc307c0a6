//go:build linux

package chaos

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/keeltest"
)

var keep = flag.Bool("keep", false, "keep the logs and stores of a test that passes, too")

// violation is a way to break a promise.
type violation string

const (
	stuck         violation = "never ended"
	notOnce       violation = "did not run exactly once"
	outOfOrder    violation = "out of session order"
	malformed     violation = "malformed log"
	wrongEnd      violation = "wrong ending"
	paidTwice     violation = "a call that is not idempotent ran twice"
	askedAgain    violation = "a model call that the log does not claim"
	disagrees     violation = "log and ledger disagree"
	unverified    violation = "does not verify"
	misread       violation = "a reader saw something other than the log"
	lost          violation = "an event was delivered, and is not in the history"
	missed        violation = "a durable consumer missed an event"
	unsealed      violation = "not everything was sealed and trimmed"
	miscounted    violation = "the totals of usage are not those of the log"
	mislisted     violation = "a list is not that of the log"
	undelivered   violation = "an event did not reach its endpoint under one id"
	died          violation = "a process failed"
	harnessFailed violation = "the harness failed"
)

// trial is one deployment of Keel, the world around it, and what was found wrong.
type trial struct {
	t   *testing.T
	ctx context.Context
	// dir has the config, the stores and each process's log.
	dir     string
	runtime string
	world   *world
	began   time.Time
	// seals says that [trial.seal] was called.
	seals bool
	// harmedIndexes counts what [trial.harmIndexes] has done.
	harmedIndexes atomic.Int32

	mu       sync.Mutex
	findings map[violation][]string
	faultLog []string
}

// newTrial prepares a folder in memory for a build of the runtime. A test that fails leaves it behind.
func newTrial(t *testing.T, runtime string, plan plan, latency time.Duration) *trial {
	return newTrialIn(t, keeltest.MemoryRoot(), runtime, plan, latency)
}

// newTrialOnDisk is for a test that depends on the time that a real disk takes, as shared flushes do.
func newTrialOnDisk(t *testing.T, runtime string, plan plan, latency time.Duration) *trial {
	return newTrialIn(t, os.TempDir(), runtime, plan, latency)
}

func newTrialIn(t *testing.T, root, runtime string, plan plan, latency time.Duration) *trial {
	dir, err := os.MkdirTemp(root, "keel-chaos")
	require.NoError(t, err)
	tr := &trial{t: t, ctx: t.Context(), dir: dir, runtime: runtime, began: time.Now(), findings: map[violation][]string{}}
	t.Cleanup(func() {
		if !t.Failed() && !*keep {
			require.NoError(t, os.RemoveAll(dir))
			return
		}
		tr.write("faults.log", strings.Join(tr.faultLog, "\n")+"\n")
		tr.write("ledger.log", tr.world.ledger.String())
		t.Logf("the logs, the ledger and the stores are kept in %s", dir)
	})
	tr.world = newWorld(tr, plan, latency)
	tr.writeConfig()
	tr.write("skills/orders/SKILL.md", skill)
	tr.writeBatchSkills(plan)
	return tr
}

func (tr *trial) writeConfig() {
	sealAfter := "1h"
	if tr.seals {
		sealAfter = "1s"
	}
	tr.write("keel.yaml", strings.NewReplacer("$MODEL", tr.world.modelURL, "$SHOP", tr.world.shopURL, "$SEAL_AFTER", sealAfter).Replace(config))
}

func (tr *trial) write(name, content string) {
	path := filepath.Join(tr.dir, name)
	require.NoError(tr.t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(tr.t, os.WriteFile(path, []byte(content), 0o600))
}

// worker opens no HTTP port. Its public URL only lets it start long jobs, which publish their results.
func (tr *trial) worker(name string, flags ...string) *process {
	return tr.process(name, "Keel is ready", append([]string{tr.runtime, "--http", "off", "--public-url", tr.world.shopURL}, flags...)...)
}

// note adds a line to the record of faults.
func (tr *trial) note(line string) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.faultLog = append(tr.faultLog, time.Now().Format(clock)+" "+line)
}

const clock = "15:04:05.000"

// find records a violation. It does not fail the test, since some tests expect one.
func (tr *trial) find(kind violation, format string, args ...any) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.findings[kind] = append(tr.findings[kind], fmt.Sprintf(format, args...))
}

func (tr *trial) found(kind violation) bool {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return len(tr.findings[kind]) > 0
}

// report tells the first few findings of each kind, and is empty if there are none.
func (tr *trial) report() string {
	const shown = 4
	tr.mu.Lock()
	defer tr.mu.Unlock()
	var out strings.Builder
	for _, kind := range slices.SortedFunc(maps.Keys(tr.findings), cmp.Compare) {
		all := tr.findings[kind]
		fmt.Fprintf(&out, "%s (%d):\n  %s\n", kind, len(all), strings.Join(all[:min(len(all), shown)], "\n  "))
	}
	return out.String()
}

// counts tells how many findings there are of each kind.
func (tr *trial) counts() string {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	counts := map[string]int{}
	for kind, all := range tr.findings {
		counts[string(kind)] = len(all)
	}
	return tally(counts)
}

func (tr *trial) mustBeClean() {
	tr.t.Helper()
	if report := tr.report(); report != "" {
		tr.t.Error("\n" + report)
	}
}
