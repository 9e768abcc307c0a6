package embedded_test

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWhatAKillLeftOfTheFirstReleaseIsCleanedUp(t *testing.T) {
	dir, stream := storeWithStream(t)
	var stat syscall.Stat_t
	require.NoError(t, syscall.Stat(dir, &stat))
	shared := fmt.Sprintf("/dev/shm/keel-%d-%d", stat.Dev, stat.Ino)
	if err := os.MkdirAll(filepath.Join(shared, "batch"), 0o700); err != nil {
		t.Skipf("/dev/shm cannot be written to: %v", err)
	}
	defer os.RemoveAll(shared)
	require.NoError(t, os.Symlink("/proc/0/fd/7", filepath.Join(stream, "batches")))

	js, closeServer := open(t, dir)
	defer closeServer()
	s, err := js.Stream(t.Context(), "S")
	require.NoError(t, err)
	assert.EqualValues(t, 1, s.CachedInfo().State.Msgs)
	assert.NoDirExists(t, shared)
	_, err = os.Lstat(filepath.Join(stream, "batches"))
	assert.ErrorIs(t, err, os.ErrNotExist)
}
