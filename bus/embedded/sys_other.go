//go:build !linux

package embedded

import (
	"errors"
	"os"
)

// notifier watches nothing here, so every folder is polled.
type notifier struct{}

func newNotifier() *notifier               { return &notifier{} }
func (*notifier) add(string) (bool, error) { return false, errors.ErrUnsupported }
func (*notifier) changed() []string        { return nil }
func (*notifier) close()                   {}

// allocate gives a part of a file its space on disk.
func allocate(file *os.File, offset, length int64) error {
	_, err := file.WriteAt(make([]byte, length), offset)
	return err
}

func removeSharedMemory(string) {}
