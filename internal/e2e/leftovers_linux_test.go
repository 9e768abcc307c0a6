package e2e

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
)

func TestAKilledRuntimesStoreIsPlainFilesThatCanBeCopied(t *testing.T) {
	r := newRig(t, config, echo)
	r.moveToDisk()
	runtime := r.serve()
	run := r.prompt("hello")
	runtime.kill()

	store := filepath.Join(r.dir, ".keel")
	var stat syscall.Stat_t
	require.NoError(t, syscall.Stat(store, &stat))
	assert.NoDirExists(t, fmt.Sprintf("/dev/shm/keel-%d-%d", stat.Dev, stat.Ino))
	require.NoError(t, filepath.WalkDir(store, func(path string, entry fs.DirEntry, err error) error {
		assert.True(t, err != nil || entry.IsDir() || entry.Type().IsRegular(), "%s is a link", path)
		return err
	}))

	copied := filepath.Join(t.TempDir(), "copy")
	require.NoError(t, os.CopyFS(copied, os.DirFS(store)))
	r.serve("--data", copied)
	assert.Equal(t, events.StatusCompleted, r.collect(run).Ended().Status)
}
