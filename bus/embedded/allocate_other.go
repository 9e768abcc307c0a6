//go:build !linux

package embedded

import "os"

// allocate gives a part of a file its space on disk.
func allocate(file *os.File, offset, length int64) error {
	_, err := file.WriteAt(make([]byte, length), offset)
	return err
}
