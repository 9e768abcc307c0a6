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

	"github.com/keel-agents/keel/internal/protect"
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
	return slices.ContainsFunc(b.writable, func(root string) bool { return protect.Within(root, path) })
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

// call is a system call for which a thread of the command waits.
type call struct {
	notification
	*located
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

// read stops early where the command's memory does.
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

// adoptUmask comes before the broker creates a file. Nothing else in the supervisor does.
func (c *call) adoptUmask() error {
	mask, err := c.status("Umask", 8)
	if err == nil {
		unix.Umask(mask)
	}
	return err
}

// hold opens a place without any access to it, until the call is answered.
func (c *call) hold(folder int, name string, flags int) (int, error) {
	fd, err := unix.Openat(folder, name, unix.O_PATH|unix.O_CLOEXEC|flags, 0)
	if err != nil {
		return missing, err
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
