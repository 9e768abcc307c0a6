package embedded

import (
	"fmt"
	"os"
	"syscall"
)

// removeSharedMemory removes the folder in which the first release staged this store's batches.
func removeSharedMemory(dir string) {
	var store syscall.Stat_t
	if err := syscall.Stat(dir, &store); err == nil {
		_ = os.RemoveAll(fmt.Sprintf("/dev/shm/keel-%d-%d", store.Dev, store.Ino)) // It may be another user's.
	}
}
