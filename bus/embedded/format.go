package embedded

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/keel-agents/keel/bus"
)

// formatFile repeats the store's format outside JetStream, since a server rewrites what it opens.
const formatFile = "keel-format"

// checkFormat only reads. A folder that cannot be read is left for the lock to explain.
func checkFormat(dir string) (marked bool, err error) {
	path := filepath.Join(dir, formatFile)
	if _, err := os.Lstat(path); err != nil {
		return false, nil
	}
	mark, err := os.ReadFile(path)
	if err = errors.Join(err, bus.CheckFormatMark(string(mark))); err != nil {
		return false, fmt.Errorf("%s: %w", path, err)
	}
	return len(mark) > 0, nil
}

// markFormat is for the holder of the lock. It checks again, since the last holder may have been newer.
func markFormat(dir string) error {
	if marked, err := checkFormat(dir); marked || err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, formatFile), fmt.Appendln(nil, bus.Format), 0o600); err != nil {
		return fmt.Errorf("mark the store's format: %w", err)
	}
	return nil
}
