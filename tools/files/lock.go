package files

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"github.com/gofrs/flock"

	"github.com/keel-agents/keel/tools"
)

const lockRetry = 2 * time.Millisecond

// lock waits for the turn to change the workspace. The lock is the system's,
// because the calls of one step may run in different processes of a host.
func (w *workspace) lock(ctx context.Context) (unlock func(), err error) {
	lock := w.newLock()
	if _, err := lock.TryLockContext(ctx, lockRetry); err != nil {
		return nil, fmt.Errorf("%w: %w", tools.ErrNotBegun, describe("locking the workspace", err))
	}
	unlock = func() { _ = lock.Close() }
	if err := w.repair(); err != nil { // The last holder may have been killed.
		unlock()
		return nil, fmt.Errorf("%w: %w", tools.ErrNotBegun, err)
	}
	return unlock, nil
}

func (w *workspace) newLock() *flock.Flock {
	if runtime.GOOS == "windows" { // It cannot lock a folder.
		return flock.New(filepath.Join(os.TempDir(), fmt.Sprintf("keel-%x.lock", sha256.Sum256([]byte(w.dir)))))
	}
	return flock.New(w.dir, flock.SetFlag(os.O_RDONLY))
}
