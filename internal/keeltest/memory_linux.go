package keeltest

import (
	"os"
	"syscall"
)

// MemoryRoot returns a folder in memory if there is one with room, and otherwise the temporary folder.
// A container's /dev/shm is often a few megabytes, which Keel would take for a full disk.
func MemoryRoot() string {
	const shm, room = "/dev/shm", 2 << 30
	var stat syscall.Statfs_t
	if err := syscall.Statfs(shm, &stat); err != nil || stat.Bavail < room/uint64(stat.Bsize) {
		return os.TempDir()
	}
	return shm
}
