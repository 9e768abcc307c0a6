package embedded

import "golang.org/x/sys/windows"

var diskFullErrors = []error{windows.ERROR_DISK_FULL, windows.ERROR_HANDLE_DISK_FULL}

// diskSpace returns the bytes that are free on a folder's disk, and its size.
func diskSpace(dir string) (free, size int64) {
	path, err := windows.UTF16PtrFromString(dir)
	if err != nil {
		return unknownSpace, unknownSpace
	}
	var available, total uint64
	if err := windows.GetDiskFreeSpaceEx(path, &available, &total, nil); err != nil {
		return unknownSpace, unknownSpace
	}
	return int64(min(available, unknownSpace)), int64(min(total, unknownSpace))
}
