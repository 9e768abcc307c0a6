package index

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/keel-agents/keel/internal/naming"
)

// file is the index file that this process has locked.
type file struct {
	path string
	lock *flock.Flock
	// opened tells it from another file that is later put at its path.
	opened fs.FileInfo
}

const (
	databaseExt = ".db"
	lockExt     = ".lock"
)

// claimFile locks the first file in a folder that no other process has, and creates it if it is
// missing. So a process that restarts finds an index that it can go on with.
func claimFile(dir string) (*file, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	for slot := 0; ; slot++ {
		f, err := tryFile(filepath.Join(dir, "runs-"+strconv.Itoa(slot)))
		if err != nil {
			return nil, err
		}
		if f == nil {
			continue
		}
		if err := f.create(); err != nil {
			f.release()
			return nil, err
		}
		return f, nil
	}
}

// tryFile returns nil if another process has the file.
func tryFile(stem string) (*file, error) {
	f := &file{path: stem + databaseExt, lock: flock.New(stem + lockExt)}
	locked, err := f.lock.TryLock()
	if !locked {
		return nil, err
	}
	return f, nil
}

// create sets the file's mode, which SQLite would leave to the umask, and copies to its write-ahead log.
func (f *file) create() error {
	opened, err := os.OpenFile(f.path, os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return err
	}
	f.opened, err = opened.Stat()
	return errors.Join(err, opened.Close())
}

func (f *file) release() { _ = f.lock.Close() } // The end of the process frees it too.

// check returns [errStale] if the file has been removed or replaced.
func (f *file) check() error {
	now, err := os.Stat(f.path)
	if err != nil || !os.SameFile(now, f.opened) {
		return fmt.Errorf("%w: its file has been removed", errStale)
	}
	return nil
}

func (f *file) size() int64 {
	info, err := os.Stat(f.path)
	if err != nil {
		return 0
	}
	return info.Size()
}

// remove removes the file, which must be closed.
func (f *file) remove() error {
	return errors.Join(os.RemoveAll(f.path+"-wal"), os.RemoveAll(f.path))
}

// removeUnused removes the indexes in a folder that no process has.
func removeUnused(dir string) error { return removeIdle(dir, time.Now()) }

// removeIdle removes the indexes in a folder that no process has, and none has written since a time.
func removeIdle(dir string, since time.Time) (failed error) {
	entries, _ := os.ReadDir(dir) // One that is missing has none.
	for _, entry := range entries {
		stem, isIndex := strings.CutSuffix(entry.Name(), databaseExt)
		info, err := entry.Info()
		if !isIndex || err != nil || info.ModTime().After(since) {
			continue
		}
		f, err := tryFile(filepath.Join(dir, stem))
		if f != nil {
			err = errors.Join(f.remove(), os.Remove(f.lock.Path()))
			f.release()
		}
		failed = errors.Join(failed, err)
	}
	return failed
}

// abandonedAfter is how long an index that no process has is kept.
const abandonedAfter = 24 * time.Hour

// DirFor returns the folder under root for the indexes of an external store, which is known by when
// it was created. It removes the abandoned indexes there, of any store, since no erasure reaches them.
func DirFor(root string, storeCreated time.Time) string {
	stores, _ := os.ReadDir(root) // It is missing until an index has been made.
	for _, store := range stores {
		dir := filepath.Join(root, store.Name())
		_ = removeIdle(dir, time.Now().Add(-abandonedAfter)) // The next start tries again.
		_ = os.Remove(dir)                                   // Only if it is empty.
	}
	return filepath.Join(root, naming.Digest(strconv.FormatInt(storeCreated.UnixNano(), 10)))
}
