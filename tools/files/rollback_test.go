package files

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/protect"
)

func TestAFailedRenameUndoesTheBatch(t *testing.T) {
	w, err := openWorkspace(tools.Call{Workspace: t.TempDir()}, protect.Policy{})
	require.NoError(t, err)
	defer w.root.Close()
	b := batch{w: w, remaining: maxEditBytes}
	for _, name := range []string{"a", "b"} {
		require.NoError(t, os.WriteFile(w.abs(name), []byte("old"), 0o644))
		require.NoError(t, b.apply(t.Context(), editArgs{Path: name, OldText: "old", NewText: "new"}))
	}
	require.NoError(t, os.Remove(w.abs("b")))
	require.NoError(t, os.Mkdir(w.abs("b"), 0o755)) // No file can be renamed onto it.

	require.Error(t, b.commit(t.Context()))
	a, err := os.ReadFile(filepath.Join(w.dir, "a"))
	require.NoError(t, err)
	assert.Equal(t, "old", string(a))
	names, err := sortedNames(w.root)
	require.NoError(t, err)
	assert.Equal(t, []string{"a", "b"}, names)
}

func TestACrashInAnOverwriteIsRepaired(t *testing.T) {
	const old, next = "the old text", "a newer, longer text"
	for left, want := range map[string]string{
		old: next, "a newer text": next, "a newer, longer": next, "a newer text\x00\x00": next, next: next,
		"a person's own text": "a person's own text", "a new": "a new",
	} {
		w, err := openWorkspace(tools.Call{Workspace: t.TempDir()}, protect.Policy{})
		require.NoError(t, err)
		j := journal{Files: []stagedFile{{Name: []byte("a"), Replaces: "another version"}}, Committed: true}
		header, err := json.Marshal(j)
		require.NoError(t, err)
		for name, content := range map[string]string{"a": left, j.temp(0): next, backupOf(j.temp(0)): old, protect.JournalName: string(header)} {
			require.NoError(t, os.WriteFile(w.abs(name), []byte(content), 0o644))
		}
		require.NoError(t, os.Link(w.abs("a"), w.abs("b")))

		require.NoError(t, Repair(w.dir))
		b, err := os.ReadFile(w.abs("b"))
		require.NoError(t, err)
		assert.Equal(t, want, string(b), left)
		names, err := sortedNames(w.root)
		require.NoError(t, err)
		assert.Equal(t, []string{"a", "b"}, names)
		w.root.Close()
	}
}
