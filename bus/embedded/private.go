package embedded

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/keel-agents/keel/internal/local"
)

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
	own := []string{lockFile, formatFile, ignoreFile, server.JetStreamStoreDir, "lost+found", ".DS_Store"}
	return !slices.Contains(own, e.Name()) && !strings.HasPrefix(e.Name(), local.TokenFile) // Its draft begins so too.
}

// ignoreInGit keeps a user's own rules, and replaces the empty file that a crash can leave.
func ignoreInGit(dir string) {
	path := filepath.Join(dir, ignoreFile)
	if info, err := os.Lstat(path); err != nil || info.Size() == 0 {
		_ = os.WriteFile(path, []byte("*\n"), 0o600) // A full disk must not stop the start, and the next one tries again.
	}
}
