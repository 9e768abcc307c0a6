package files

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/protect"
	"github.com/keel-agents/keel/tools"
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
