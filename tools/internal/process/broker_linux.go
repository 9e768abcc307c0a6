package process

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/tools/protect"
)

// broker makes a command's system calls on paths for it, if the policy allows them.
//
// Landlock cannot deny a path inside one that it granted, and a mount hides only a file that exists, until
// someone replaces it. So seccomp suspends each such call. The broker copies its arguments, opens what they
// lead to, checks that, and acts on the same descriptors. Nothing that the command changes between the check
// and the use can redirect it.
type broker struct {
	listener int
	sandbox  *Sandbox
	policies *currentPolicy
	handlers map[uint32]handler
	// writable is the sandbox's Write, with links followed.
	writable []string
	// placeholders are kept by path, so that stat and open find the same file.
	placeholders map[string]int
}

// A handler carries out one call. An error that is no errno is EACCES to the command.
type handler func(*call) error

var (
	// errProtected is what a command gets for a change that the policy forbids.
	errProtected = unix.EROFS
	// errContinue lets the kernel make the call itself. The command can still change the arguments, so this
	// is only for a call that is harmless whatever they are.
	errContinue = errors.New("the kernel makes the call")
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
	addFD struct {
		id              uint64
		_, fd, _, flags uint32
	}
)

func newBroker(listener int, s *Sandbox, policies *currentPolicy) *broker {
	b := &broker{listener: listener, sandbox: s, policies: policies, handlers: allHandlers(), placeholders: map[string]int{}}
	for _, path := range s.Write {
		if target, err := protect.Resolve(path); err == nil {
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
			if b.allExited() {
				return
			}
			continue // Its caller was killed or interrupted.
		}
		c.resolvedPolicy = b.policies.Load()
		err := b.handlers[c.number](c)
		if !errors.Is(err, errDeferred) {
			c.respond(err)
		}
	}
}

func (b *broker) allExited() bool {
	state := []unix.PollFd{{Fd: int32(b.listener)}}
	_, _ = unix.Poll(state, 0) // If it fails, the next call tries again.
	return state[0].Revents&unix.POLLHUP != 0
}

func (b *broker) mayWrite(path string) bool {
	return slices.ContainsFunc(b.writable, func(root string) bool { return protect.Within(root, path) })
}

// respond sends the call's result, which resumes the command's thread.
func (c *call) respond(err error) {
	c.closeHeld()
	r := response{id: c.id, result: int64(c.result)}
	errno, isErrno := errors.AsType[unix.Errno](err)
	switch {
	case errors.Is(err, errContinue):
		r.flags = unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE
	case isErrno:
		r.errno = -int32(errno)
	case err != nil:
		r.errno = -int32(unix.EACCES)
	}
	_, _ = ioctl(c.broker.listener, unix.SECCOMP_IOCTL_NOTIF_SEND, &r) // A caller that was killed needs none.
}

// respondLater runs finish on another goroutine, so that the broker keeps serving while it blocks. That
// goroutine is outside the sandbox, so Landlock does not check what finish does.
func (c *call) respondLater(finish func() error) error {
	go func() { c.respond(finish()) }()
	return errDeferred
}

// returnFD installs fd in the command as the call's result. It closes the broker's copy before the command
// resumes, or executing a file that was just written could fail with ETXTBSY.
func (c *call) returnFD(fd, openFlags int) (err error) {
	defer unix.Close(fd)
	c.result, err = ioctl(c.broker.listener, unix.SECCOMP_IOCTL_NOTIF_ADDFD, &addFD{id: c.id, fd: uint32(fd), flags: uint32(openFlags & unix.O_CLOEXEC)})
	return err
}

func ioctl[T notification | response | addFD](fd int, request uintptr, arg *T) (int, error) {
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

// call is a system call for which a thread of the command waits.
type call struct {
	notification
	*resolvedPolicy
	broker *broker
	result int
	// held is closed when the call is answered.
	held []int
}

// pathArg is a path in the command's memory, and the descriptor of the folder where it starts.
type pathArg struct {
	from    int
	address uint64
}

func (c *call) int(n int) int { return int(int32(c.args[n])) }

// path is argument n, and pathAt argument n+1 with n as its folder.
func (c *call) path(n int) pathArg   { return pathArg{unix.AT_FDCWD, c.args[n]} }
func (c *call) pathAt(n int) pathArg { return pathArg{c.int(n), c.args[n+1]} }

// read copies from the command's memory. It returns fewer bytes if the mapping ends first.
func (c *call) read(address uint64, size int) ([]byte, error) {
	data := make([]byte, size)
	local := []unix.Iovec{{Base: &data[0]}}
	local[0].SetLen(size)
	n, err := unix.ProcessVMReadv(int(c.tid), local, []unix.RemoteIovec{{Base: uintptr(address), Len: size}}, 0)
	if err != nil {
		return nil, err
	}
	return data[:n], nil
}

// writeValue copies a value into the command's memory.
func writeValue[T unix.Stat_t | unix.Statx_t | uint64](c *call, address uint64, value *T) error {
	size := int(unsafe.Sizeof(*value))
	local := []unix.Iovec{{Base: (*byte)(unsafe.Pointer(value))}}
	local[0].SetLen(size)
	n, err := unix.ProcessVMWritev(int(c.tid), local, []unix.RemoteIovec{{Base: uintptr(address), Len: size}}, 0)
	if err == nil && n < size {
		return unix.EFAULT
	}
	return err
}

func (c *call) readString(address uint64) (string, error) {
	data, err := c.read(address, unix.PathMax)
	if err != nil {
		return "", err
	}
	text, _, ended := bytes.Cut(data, []byte{0})
	if !ended {
		return "", unix.ENAMETOOLONG
	}
	return string(text), nil
}

// status returns a number from the thread's entry in /proc.
func (c *call) status(field string, base int) (int, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", c.tid))
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(status), "\n"+field+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	number, err := strconv.ParseInt(value, base, 32)
	return int(number), err
}

func (c *call) pid() (int, error) { return c.status("Tgid", 10) }

// adoptUmask takes on the command's umask before the broker creates a file for it. That is safe because
// nothing else in the supervisor creates files.
func (c *call) adoptUmask() error {
	mask, err := c.status("Umask", 8)
	if err == nil {
		unix.Umask(mask)
	}
	return err
}

// hold opens a path with O_PATH, which pins the file without giving access to it. The descriptor is closed
// when the call is answered.
func (c *call) hold(folder int, name string, flags int) (int, error) {
	fd, err := unix.Openat(folder, name, unix.O_PATH|unix.O_CLOEXEC|flags, 0)
	if err != nil {
		return noFD, err
	}
	c.held = append(c.held, fd)
	return fd, nil
}

func (c *call) closeHeld() {
	for _, fd := range c.held {
		unix.Close(fd)
	}
	c.held = nil
}
