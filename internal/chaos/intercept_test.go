//go:build linux

package chaos

import (
	"errors"
	"fmt"
	"os/exec"
	"runtime"
	"sync"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// systemCall is the kernel's struct seccomp_notif.
type systemCall struct {
	id        uint64
	pid, _    uint32
	number, _ uint32
	_         uint64
	args      [6]uint64
}

// callResult is the kernel's struct seccomp_notif_resp.
type callResult struct {
	id    uint64
	_     int64
	_     int32
	flags uint32
}

// verdict is what becomes of an intercepted call.
type verdict int

const (
	proceed verdict = iota
	// succeed returns 0 without making the call.
	succeed
	neverReturn
)

var errNoSeccomp = errors.New("cannot intercept flushes with seccomp")

// needInterception skips a test where the kernel or a sandbox does not allow it.
func needInterception(t *testing.T) {
	cmd, exited := exec.Command("true"), make(chan struct{})
	defer close(exited)
	if err := startIntercepted(cmd, exited, func(systemCall) verdict { return proceed }); err != nil {
		t.Skip(err)
	}
	_ = cmd.Wait()
}

// startIntercepted starts a command whose flushes, and opens with O_SYNC, each wait for judge.
func startIntercepted(cmd *exec.Cmd, exited <-chan struct{}, judge func(systemCall) verdict) error {
	started := make(chan error)
	go func() {
		// The filter is for this thread and its children. The thread stays locked, so it ends with the goroutine.
		runtime.LockOSThread()
		listener, err := filterFlushes()
		if err != nil {
			started <- fmt.Errorf("%w: %w", errNoSeccomp, err)
			return
		}
		defer unix.Close(listener)
		err = cmd.Start()
		started <- err
		if err == nil {
			serveCalls(listener, exited, judge)
		}
	}()
	return <-started
}

func filterFlushes() (listener int, err error) {
	const (
		load, ifEqual, ifSet, answer = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_JMP | unix.BPF_JSET, unix.BPF_RET
		// These are offsets in struct seccomp_data.
		number, openFlags = 0, 32
	)
	filter := []unix.SockFilter{
		{Code: load, K: number},
		{Code: ifEqual, K: unix.SYS_FSYNC, Jt: 4},
		{Code: ifEqual, K: unix.SYS_FDATASYNC, Jt: 3},
		{Code: ifEqual, K: unix.SYS_OPENAT, Jf: 3},
		{Code: load, K: openFlags},
		{Code: ifSet, K: unix.O_DSYNC, Jf: 1}, // O_SYNC includes it.
		{Code: answer, K: unix.SECCOMP_RET_USER_NOTIF},
		{Code: answer, K: unix.SECCOMP_RET_ALLOW},
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return 0, err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return 0, errno
	}
	return int(fd), nil
}

// serveCalls returns once the process has exited and each of its calls is judged.
func serveCalls(listener int, exited <-chan struct{}, judge func(systemCall) verdict) {
	var judging sync.WaitGroup
	defer judging.Wait()
	for {
		select {
		case <-exited:
			return
		default:
		}
		if ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(listener), Events: unix.POLLIN}}, 100); ready < 1 {
			continue
		}
		var call systemCall
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(listener), unix.SECCOMP_IOCTL_NOTIF_RECV, uintptr(unsafe.Pointer(&call))); errno != 0 {
			continue // A signal has interrupted the call, which will be made again.
		}
		judging.Go(func() {
			result := callResult{id: call.id}
			switch judge(call) {
			case neverReturn:
				return
			case proceed:
				result.flags = unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE
			case succeed:
			}
			_, _, _ = unix.Syscall(unix.SYS_IOCTL, uintptr(listener), unix.SECCOMP_IOCTL_NOTIF_SEND, uintptr(unsafe.Pointer(&result)))
		})
	}
}
