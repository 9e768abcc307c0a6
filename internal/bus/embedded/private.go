package embedded

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/nats-io/nats-server/v2/server"
)

const lockFile = "lock"

// makePrivate creates the store's folder, and closes it to other users. A folder
// that holds other things too, as /tmp does, keeps its rights: only the data's own is closed.
func makePrivate(dir string) error {
	data := filepath.Join(dir, server.JetStreamStoreDir)
	if err := os.MkdirAll(data, 0o700); err != nil {
		return fmt.Errorf("create the store: %w", err)
	}
	if err := os.Chmod(data, 0o700); err != nil { //nolint:gosec // It is a folder.
		return fmt.Errorf("close the store to other users: %w; run Keel as its owner", err)
	}
	foreign := func(e os.DirEntry) bool {
		return !slices.Contains([]string{lockFile, formatFile, server.JetStreamStoreDir}, e.Name())
	}
	if entries, err := os.ReadDir(dir); err == nil && !slices.ContainsFunc(entries, foreign) {
		_ = os.Chmod(dir, 0o700) //nolint:gosec // A mounted volume may be another user's.
	}
	return nil
}
