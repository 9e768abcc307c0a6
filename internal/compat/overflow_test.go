package compat

import (
	"bytes"
	"encoding/json"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
)

// The run was recorded when an overflow got one compaction and one more try.
func TestAnOverflowFromBeforeRepairsVerifies(t *testing.T) {
	recorded, err := os.ReadFile("testdata/overflow-1.jsonl")
	require.NoError(t, err)
	var log []events.Event
	for line := range bytes.Lines(recorded) {
		var e events.Event
		require.NoError(t, json.Unmarshal(line, &e))
		log = append(log, e)
	}
	require.Len(t, log, 6)
	require.NoError(t, loop.Verify(log))
}
