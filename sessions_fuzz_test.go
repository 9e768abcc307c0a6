package keel

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// A file that is imported has a result for each call, stays within the limits, and
// is imported again once it has been written out.
func FuzzSessionExport(f *testing.F) {
	f.Add([]byte(`{"format":"keel.session","version":1,"turns":[]}`))
	f.Add([]byte(`{"format":"keel.session","version":1,"agent":"a","session":"s","definition":{"name":"a"},"turns":[
		{"started":"2026-01-01T00:00:00Z","in_view":4,"standing":{"state":{"a":[1]},"sections":{"s":"t"}},"messages":[
			{"role":"user","text":"hi","attachments":[{"data":"aGk="}]},
			{"role":"assistant","tool_calls":[{"call_id":"c","name":"t","arguments":{"n":1}}],"opaque":{"origin":"o","data":[]}},
			{"role":"tool","call_id":"c","text":"ok"},{"role":"assistant","text":"done"}]},
		{"in_view":1,"messages":[{"role":"user","text":"more"}]}]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		file, turns, err := readExport(data)
		if err != nil {
			return
		}
		open, ids := 0, map[string]bool{}
		for _, m := range visible(turns) {
			open += len(m.ToolCalls)
			if m.Role == events.RoleTool {
				open--
			}
			require.GreaterOrEqual(t, open, 0)
		}
		require.Zero(t, open)
		for _, turn := range turns {
			require.False(t, ids[turn.ID] || text.TooDeep(turn.Standing.State))
			ids[turn.ID] = true
		}

		file.Turns, err = text.JSON(turns)
		require.NoError(t, err)
		file.Checksum = file.checksum()
		written, err := json.MarshalIndent(file, "", "\t")
		require.NoError(t, err)
		_, again, err := readExport(written)
		require.NoError(t, err)
		require.Len(t, again, len(turns))
	})
}
