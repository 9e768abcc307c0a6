package embedded

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gofrs/flock"
	"github.com/nats-io/nats-server/v2/server"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/local"
)

// lockStore takes the lock that the server lacks: two servers on one store
// silently lose writes. The system frees it however the process ends.
func lockStore(dir string) (*flock.Flock, error) {
	if _, err := checkFormat(dir); err != nil {
		return nil, err
	}
	if err := makePrivate(dir); err != nil {
		return nil, err
	}
	lock := flock.New(filepath.Join(dir, lockFile))
	locked, err := lock.TryLock()
	if err != nil {
		return nil, fmt.Errorf("lock the store: %w", err)
	}
	if !locked {
		return nil, fmt.Errorf("%s: %w", dir, ErrLocked)
	}
	if err := markFormat(dir); err != nil {
		return nil, errors.Join(err, lock.Unlock())
	}
	return lock, nil
}

// formatFile repeats the store's format outside JetStream, since a server rewrites what it opens.
const formatFile = "keel-format"

// checkFormat only reads. A folder that cannot be read is left for the lock to explain.
func checkFormat(dir string) (marked bool, err error) {
	path := filepath.Join(dir, formatFile)
	if _, err := os.Lstat(path); err != nil {
		return false, nil
	}
	mark, err := os.ReadFile(path)
	if err := errors.Join(err, bus.CheckFormatMark(string(mark))); err != nil {
		return false, fmt.Errorf("%s: %w", path, err)
	}
	return len(mark) > 0, nil
}

// markFormat writes the mark if there is none. The caller must hold the lock. It checks again,
// since the last holder may have been newer.
func markFormat(dir string) error {
	marked, err := checkFormat(dir)
	if marked || err != nil {
		return err
	}
	return writeFormat(dir)
}

// writeFormat marks the store with this build's format. It writes over the old mark, which is no
// longer than the new one, so that a kill leaves one or the other, and a full disk does not matter.
func writeFormat(dir string) error {
	path, mark := filepath.Join(dir, formatFile), fmt.Appendln(nil, bus.Format)
	if old, _ := os.ReadFile(path); bytes.Equal(old, mark) {
		return nil
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err == nil {
		_, err = file.Write(mark)
		err = errors.Join(err, file.Truncate(int64(len(mark))), file.Sync(), file.Close())
	}
	if err != nil {
		return fmt.Errorf("mark the store's format: %w", err)
	}
	return nil
}

const (
	lockFile   = "lock"
	ignoreFile = ".gitignore"
)

// makePrivate creates the store's folder, closes it to other users, and hides it from git. A folder
// that holds other things too, as /tmp does, is left as it is: only the data's own folder is closed.
func makePrivate(dir string) error {
	if err := os.MkdirAll(accountPath(dir), 0o700); err != nil {
		return fmt.Errorf("create the store: %w", err)
	}
	if err := os.Chmod(dataPath(dir), 0o700); err != nil { //nolint:gosec // It is a folder.
		return fmt.Errorf("close the store to other users: %w; run Keel as its owner", err)
	}
	entries, err := os.ReadDir(dir)
	if err == nil && !slices.ContainsFunc(entries, isForeign) {
		_ = os.Chmod(dir, 0o700) //nolint:gosec // A mounted volume may be another user's.
		ignoreInGit(dir)
	}
	return nil
}

// isForeign reports whether an entry of the store's folder was put there by neither Keel nor the system.
func isForeign(e os.DirEntry) bool {
	own := []string{lockFile, formatFile, ignoreFile, local.IndexDir, server.JetStreamStoreDir, "lost+found", ".DS_Store"}
	return !slices.Contains(own, e.Name()) && !strings.HasPrefix(e.Name(), local.TokenFile) // Its temporary file has the same prefix.
}

// ignoreInGit keeps a user's own rules, and replaces the empty file that a crash can leave.
func ignoreInGit(dir string) {
	path := filepath.Join(dir, ignoreFile)
	if info, err := os.Lstat(path); err != nil || info.Size() == 0 {
		_ = os.WriteFile(path, []byte("*\n"), 0o600) // A full disk must not stop the start, and the next one tries again.
	}
}

// The server's names for its folders and files, which it does not export.
const (
	// streamsDir is in the account's folder, and the others are in a stream's.
	streamsDir   = "streams"
	blocksDir    = "msgs"
	consumersDir = "obs"
	batchesDir   = "batches"
	// indexFile is among the blocks.
	indexFile = "index.db"
)

// dataPath returns the server's folder in a store. The server takes each entry of it for an account.
func dataPath(store string) string { return filepath.Join(store, server.JetStreamStoreDir) }

// accountPath returns the folder of the only account. Keel's scratch files go there.
func accountPath(store string) string {
	return filepath.Join(dataPath(store), server.DEFAULT_GLOBAL_ACCOUNT)
}

func streamsPath(store string) string { return filepath.Join(accountPath(store), streamsDir) }

// subdirs returns the paths of the folders in a folder. One that is missing has none.
func subdirs(dir string) (paths []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.Type() == fs.ModeDir {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths
}
