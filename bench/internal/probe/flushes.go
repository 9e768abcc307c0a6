package probe

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Flushes counts a process tree's flushes to disk, and may hold each back as a slow disk
// would. It is a seccomp notifier: the kernel hands it those calls, and no others.
type Flushes struct {
	delay       time.Duration
	count, held atomic.Int64
}

// notification and response are the kernel's seccomp_notif and seccomp_notif_resp.
type (
	notification struct {
		id        uint64
		thread, _ uint32
		call, _   uint32
		_         uint64
		arguments [6]uint64
	}
	response struct {
		id    uint64
		_     [12]byte
		flags uint32
	}
)

// StartCounting starts cmd, and adds delay to each flush that it and its descendants make.
func StartCounting(cmd *exec.Cmd, delay time.Duration) (*Flushes, error) {
	f, started := &Flushes{delay: delay}, make(chan error)
	go func() {
		// A filter is a thread's, and passes to its children. The thread is never unlocked, so it ends here.
		runtime.LockOSThread()
		listener, err := installFilter()
		if err != nil {
			started <- fmt.Errorf("watch flushes with seccomp, which needs Linux 5.19: %w", err)
			return
		}
		go f.serve(listener)
		started <- cmd.Start()
	}()
	return f, <-started
}

// Total returns the number of flushes so far, and how long they were held in all.
func (f *Flushes) Total() (int, time.Duration) {
	return int(f.count.Load()), time.Duration(f.held.Load())
}

// installFilter also takes opening a file with O_SYNC or O_DSYNC for one flush.
// That is how NATS writes its small state files, with one write each.
func installFilter() (listener int, err error) {
	const (
		load, equal, anyOf, ret = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_JMP | unix.BPF_JSET, unix.BPF_RET
		call, thirdArgument     = 0, 32 // Offsets in seccomp_data, on a little-endian machine.
	)
	filter := []unix.SockFilter{
		{Code: load, K: call},
		{Code: equal, K: unix.SYS_FSYNC, Jt: 4},
		{Code: equal, K: unix.SYS_FDATASYNC, Jt: 3},
		{Code: equal, K: unix.SYS_OPENAT, Jf: 3},
		{Code: load, K: thirdArgument},
		{Code: anyOf, K: unix.O_DSYNC, Jf: 1},
		{Code: ret, K: unix.SECCOMP_RET_USER_NOTIF},
		{Code: ret, K: unix.SECCOMP_RET_ALLOW},
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return 0, err
	}
	// Without the second flag a signal would have a flush held twice, and without the third
	// some kernels would turn on a mitigation that slows the whole process.
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV | unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return 0, errno
	}
	return int(fd), nil
}

// serve ends when the last process under the filter has.
func (f *Flushes) serve(listener int) {
	var holding sync.WaitGroup
	defer unix.Close(listener)
	defer holding.Wait()
	for {
		ready := []unix.PollFd{{Fd: int32(listener), Events: unix.POLLIN}}
		if _, err := unix.Poll(ready, -1); errors.Is(err, unix.EINTR) {
			continue
		} else if ready[0].Revents&unix.POLLIN == 0 {
			return
		}
		var n notification
		if ioctl(listener, unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(&n)) {
			received := time.Now()
			holding.Go(func() { f.release(listener, n, received) })
		}
	}
}

func (f *Flushes) release(listener int, n notification, received time.Time) {
	defer ioctl(listener, unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&response{id: n.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}))
	if n.inMemory() {
		return
	}
	// An idle Go process rounds time.Sleep up by as much as a millisecond.
	for time.Since(received) < f.delay {
		left := unix.NsecToTimespec(int64(f.delay - time.Since(received)))
		_ = unix.Nanosleep(&left, nil)
	}
	f.count.Add(1)
	f.held.Add(int64(time.Since(received)))
}

// inMemory reports whether a flush is of a file on tmpfs, and so never reaches a disk.
func (n notification) inMemory() bool {
	path := fmt.Sprintf("/proc/%d/fd/%d", n.thread, n.arguments[0])
	if n.call == unix.SYS_OPENAT {
		memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", n.thread))
		if err != nil {
			return false
		}
		defer memory.Close()
		name := make([]byte, unix.PathMax)
		_, _ = memory.ReadAt(name, int64(n.arguments[1])) // It is cut short where the mapping ends.
		path = filepath.Dir(unix.ByteSliceToString(name))
	}
	if !filepath.IsAbs(path) {
		return false
	}
	var system unix.Statfs_t
	err := unix.Statfs(path, &system)
	return err == nil && system.Type == unix.TMPFS_MAGIC
}

// ioctl fails if the caller of the flush has died meanwhile.
func ioctl(fd int, request uintptr, arg unsafe.Pointer) bool {
	for {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(arg)); errno != unix.EINTR {
			return errno == 0
		}
	}
}
