//go:build !linux

package keeltest

import "os"

// MemoryRoot returns the temporary folder, since only Linux has a standard one in memory.
func MemoryRoot() string { return os.TempDir() }
