package loop_test

import (
	"compress/gzip"
	"encoding/json"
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

type frozenRun struct {
	// Name is the scenario's file, and which of its runs this is.
	Name   string         `json:"name"`
	Events []events.Event `json:"events"`
}

// TestFrozenRunsVerify holds the loop to deciding an old run as it did. The scenarios cannot, since
// -rewrite accepts whatever the loop now decides.
func TestFrozenRunsVerify(t *testing.T) {
	sets, err := filepath.Glob(filepath.Join(frozenDir, "*.jsonl.gz"))
	require.NoError(t, err)
	require.NotEmpty(t, sets)
	for _, path := range sets {
		for _, run := range readFrozenRuns(t, path) {
			assert.NoError(t, loop.Verify(run.Events),
				`%s in %s: the loop decides an old run differently; see "A change to what the loop decides" in docs/extending.md`, run.Name, path)
		}
	}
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
