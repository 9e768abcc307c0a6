package embedded

import (
	"os"

	"golang.org/x/sys/unix"
)

// allocate gives a part of a file its space on disk.
func allocate(file *os.File, offset, length int64) error {
	return unix.Fallocate(int(file.Fd()), 0, offset, length)
}
