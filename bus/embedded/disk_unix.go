//go:build unix

package embedded

import "golang.org/x/sys/unix"

var diskFullErrors = []error{unix.ENOSPC, unix.EDQUOT}

// diskSpace returns the bytes that are free on a folder's disk, and its size.
func diskSpace(dir string) (free, size int64) {
	var stat unix.Statfs_t
	if err := unix.Statfs(dir, &stat); err != nil || stat.Blocks == 0 {
		return unknownSpace, unknownSpace
	}
	block := uint64(stat.Bsize)
	return int64(min(stat.Bavail*block, unknownSpace)), int64(min(stat.Blocks*block, unknownSpace))
}
