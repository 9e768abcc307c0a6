package loop_test

import (
	"compress/gzip"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
)

// frozenDir holds the scenarios' runs as earlier versions of the loop decided them. Each file is
// a set of runs, which is never changed: gzip of JSON, with a frozenRun on each line.
const frozenDir = "../../internal/compat/testdata/runs"

var freeze = flag.Bool("freeze", false, "add the runs of TestScenarios to "+frozenDir+", as a new set")

type frozenRun struct {
	// Name is the scenario's file, and which of its runs this is.
	Name   string         `json:"name"`
	Events []events.Event `json:"events"`
}

// TestFrozenRunsVerify holds the loop to deciding an old run as it did. The scenarios cannot, since
// -rewrite accepts whatever the loop now decides.
func TestFrozenRunsVerify(t *testing.T) {
	for _, path := range frozenSets(t) {
		for _, run := range readFrozenRuns(t, path) {
			assert.NoError(t, loop.Verify(run.Events),
				`%s in %s: the loop decides an old run differently; see "A change to what the loop decides" in CONTRIBUTING.md`, run.Name, path)
		}
	}
}

func TestVerifySaysWhenNoAgentIsPinned(t *testing.T) {
	var s loop.State
	started := s.Next(events.RunStarted{View: &events.View{}}, epoch)
	s.Apply(started)
	err := loop.Verify([]events.Event{started, s.Next(events.StepEnd{}, epoch)})
	assert.ErrorContains(t, err, "no step has pinned an agent")
}

func frozenSets(t *testing.T) []string {
	paths, err := filepath.Glob(filepath.Join(frozenDir, "*.jsonl.gz"))
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	return paths
}

// writeFrozenRuns adds a set, under the next number. It never replaces one.
func writeFrozenRuns(t *testing.T, runs []frozenRun) {
	path := filepath.Join(frozenDir, fmt.Sprint(len(frozenSets(t))+1, ".jsonl.gz"))
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	require.NoError(t, err)
	zipped := gzip.NewWriter(file)
	lines := json.NewEncoder(zipped)
	lines.SetEscapeHTML(false) // A request's hash is of a tool's schema as it is spelled.
	for _, run := range runs {
		require.NoError(t, lines.Encode(run))
	}
	require.NoError(t, zipped.Close())
	require.NoError(t, file.Close())
}

func readFrozenRuns(t *testing.T, path string) []frozenRun {
	file, err := os.Open(path)
	require.NoError(t, err)
	defer file.Close()
	unzipped, err := gzip.NewReader(file)
	require.NoError(t, err)

	var runs []frozenRun
	for lines := json.NewDecoder(unzipped); lines.More(); {
		var run frozenRun
		require.NoError(t, lines.Decode(&run))
		require.NotEmpty(t, run.Events)
		runs = append(runs, run)
	}
	require.NotEmpty(t, runs)
	return runs
}
