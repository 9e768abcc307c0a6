package embedded

import (
	"encoding/binary"
	"fmt"
	"maps"
	"os"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// notifier is inotify, read without waiting. The kernel queues an event before the call
// that caused it returns, so a read misses nothing earlier. A library's channel promises no such thing.
type notifier struct {
	// fd is -1 if the user has no inotify instance left. Then every add fails.
	fd   int
	dirs map[uint32]string
	buf  [4096]byte
}

func newNotifier() *notifier {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	if err != nil {
		fd = -1
	}
	return &notifier{fd: fd, dirs: map[uint32]string{}}
}

// add reports whether the folder was not watched before.
func (n *notifier) add(dir string) (added bool, err error) {
	id, err := unix.InotifyAddWatch(n.fd, dir, unix.IN_CREATE|unix.IN_DELETE|unix.IN_MOVE)
	if err != nil {
		return false, err
	}
	_, known := n.dirs[uint32(id)]
	n.dirs[uint32(id)] = dir
	return !known, nil
}

// changed returns the folders that have gained or lost an entry since the last call.
func (n *notifier) changed() (dirs []string) {
	for {
		size, err := unix.Read(n.fd, n.buf[:])
		if err != nil {
			slices.Sort(dirs)
			return slices.Compact(dirs)
		}
		// An event is its watch, mask, cookie and the length of the name that follows.
		for rest := n.buf[:size]; len(rest) > 0; rest = rest[unix.SizeofInotifyEvent+binary.NativeEndian.Uint32(rest[12:]):] {
			id, mask := binary.NativeEndian.Uint32(rest), binary.NativeEndian.Uint32(rest[4:])
			switch {
			case mask&unix.IN_Q_OVERFLOW != 0:
				dirs = slices.AppendSeq(dirs, maps.Values(n.dirs))
			case mask&unix.IN_IGNORED != 0:
				delete(n.dirs, id)
			default:
				dirs = append(dirs, n.dirs[id])
			}
		}
	}
}

func (n *notifier) close() {
	_ = unix.Close(n.fd) // Nothing is written through it.
	n.fd = -1
}

// allocate gives a part of a file its space on disk.
func allocate(file *os.File, offset, length int64) error {
	return unix.Fallocate(int(file.Fd()), 0, offset, length)
}

// removeSharedMemory removes the folder in which the first release staged this store's batches.
func removeSharedMemory(dir string) {
	var store syscall.Stat_t
	if err := syscall.Stat(dir, &store); err == nil {
		_ = os.RemoveAll(fmt.Sprintf("/dev/shm/keel-%d-%d", store.Dev, store.Ino)) // It may be another user's.
	}
}
