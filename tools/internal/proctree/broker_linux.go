package proctree

import (
	"errors"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/internal/walls"
)

// broker makes a command's system calls on paths for it, if the walls allow them.
//
// Landlock cannot take back a path inside one that it granted, and a mount can cover only a
// file that exists, until someone replaces it. So seccomp stops each such call. The broker
// copies its arguments, opens what they lead to, judges that, and acts on the same
// descriptors: nothing that the command changes meanwhile can redirect it.
type broker struct {
	listener int
	sandbox  *Sandbox
	rules    *currentRule
	handlers map[uint32]handler
	// writable is the sandbox's Write, with links followed.
	writable []string
	// standIns are kept by path, so that stat and open find the same file.
	standIns map[string]int
}

// A handler carries out one call. An error that is no errno is EACCES to the command.
type handler func(*call) error

var (
	// errWalled is what a command gets for a change that the walls forbid.
	errWalled = unix.EROFS
	// errProceed has the kernel make the call after all. The command can change the arguments
	// first, so this is only for a call that is harmless whatever they are.
	errProceed = errors.New("the kernel makes the call")
	// errDeferred says that another goroutine will answer.
	errDeferred = errors.New("the call is answered later")
)

// These are struct seccomp_notif, seccomp_notif_resp and seccomp_notif_addfd.
type (
	notification struct {
		id        uint64
		tid, _    uint32
		number, _ uint32
		_         uint64
		args      [6]uint64
	}
	response struct {
		id     uint64
		result int64
		errno  int32
		flags  uint32
	}
	handover struct {
		id              uint64
		_, fd, _, flags uint32
	}
)

func newBroker(listener int, s *Sandbox, rules *currentRule) *broker {
	b := &broker{listener: listener, sandbox: s, rules: rules, handlers: brokered(), standIns: map[string]int{}}
	for _, path := range s.Write {
		if target, err := walls.Follow(path); err == nil {
			b.writable = append(b.writable, target)
		}
	}
	return b
}

// serve returns once no process is left to make a call.
func (b *broker) serve() {
	// Each side then runs on the core that the other leaves. Kernels before 6.6 refuse, and are only slower.
	_ = unix.IoctlSetInt(b.listener, unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
	for {
		c := &call{broker: b}
		if _, err := ioctl(b.listener, unix.SECCOMP_IOCTL_NOTIF_RECV, &c.notification); err != nil {
			if b.deserted() {
				return
			}
			continue // Its caller was killed or interrupted.
		}
		c.located = b.rules.Load()
		err := b.handlers[c.number](c)
		if !errors.Is(err, errDeferred) {
			c.answer(err)
		}
	}
}

func (b *broker) deserted() bool {
	state := []unix.PollFd{{Fd: int32(b.listener)}}
	_, _ = unix.Poll(state, 0) // If it fails, the next call tries again.
	return state[0].Revents&unix.POLLHUP != 0
}

func (b *broker) mayWrite(path string) bool {
	return slices.ContainsFunc(b.writable, func(root string) bool { return walls.Within(root, path) })
}

// answer lets the command go on.
func (c *call) answer(err error) {
	c.closeHeld()
	r := response{id: c.id, result: int64(c.result)}
	switch errno, isErrno := errors.AsType[unix.Errno](err); {
	case errors.Is(err, errProceed):
		r.flags = unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE
	case isErrno:
		r.errno = -int32(errno)
	case err != nil:
		r.errno = -int32(unix.EACCES)
	}
	_, _ = ioctl(c.broker.listener, unix.SECCOMP_IOCTL_NOTIF_SEND, &r) // A caller that was killed needs none.
}

// later finishes a call that may block. It runs outside the sandbox, so the call must have been judged whole.
func (c *call) later(finish func() error) error {
	go func() { c.answer(finish()) }()
	return errDeferred
}

// give makes a descriptor the call's result. The broker's own is closed before the
// command goes on, or a program that it had just written could be too busy to run.
func (c *call) give(fd, openFlags int) (err error) {
	defer unix.Close(fd)
	c.result, err = ioctl(c.broker.listener, unix.SECCOMP_IOCTL_NOTIF_ADDFD, &handover{id: c.id, fd: uint32(fd), flags: uint32(openFlags & unix.O_CLOEXEC)})
	return err
}

func ioctl[T notification | response | handover](fd int, request uintptr, arg *T) (int, error) {
	for {
		result, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(unsafe.Pointer(arg)))
		switch errno {
		case 0:
			return int(result), nil
		case unix.EINTR:
		default:
			return 0, errno
		}
	}
}
