package process

import (
	"bytes"
	"encoding/binary"
	"errors"
	"maps"
	"net/netip"
	"path/filepath"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/tools/protect"
)

// allHandlers returns the handlers of the broker's system calls, by number.
func allHandlers() map[uint32]handler {
	handlers := map[uint32]handler{
		unix.SYS_OPENAT:       func(c *call) error { return c.open(c.pathAt(0), c.int(2), c.int(3)) },
		unix.SYS_TRUNCATE:     func(c *call) error { return c.truncate(c.path(0), int64(c.args[1])) },
		unix.SYS_MKDIRAT:      func(c *call) error { return c.mkdir(c.pathAt(0), c.int(2)) },
		unix.SYS_MKNODAT:      func(c *call) error { return c.mknod(c.pathAt(0), c.int(2), c.int(3)) },
		unix.SYS_SYMLINKAT:    func(c *call) error { return c.symlink(c.args[0], c.pathAt(1)) },
		unix.SYS_LINKAT:       func(c *call) error { return c.link(c.pathAt(0), c.pathAt(2), c.int(4)) },
		unix.SYS_UNLINKAT:     func(c *call) error { return c.unlink(c.pathAt(0), c.int(2)) },
		unix.SYS_RENAMEAT2:    func(c *call) error { return c.rename(c.pathAt(0), c.pathAt(2), c.int(4)) },
		unix.SYS_FCHMOD:       func(c *call) error { return c.onDescriptor(c.int(0), c.chmodTo(1)) },
		unix.SYS_FCHMODAT:     func(c *call) error { return c.onPath(c.pathAt(0), 0, c.chmodTo(2)) },
		unix.SYS_FCHMODAT2:    func(c *call) error { return c.onPath(c.pathAt(0), c.int(3), c.chmodTo(2)) },
		unix.SYS_FCHOWN:       func(c *call) error { return c.onDescriptor(c.int(0), c.chownTo(1)) },
		unix.SYS_FCHOWNAT:     func(c *call) error { return c.onPath(c.pathAt(0), c.int(4), c.chownTo(2)) },
		unix.SYS_STATX:        func(c *call) error { return c.statx(c.pathAt(0), c.int(2), c.int(3), c.args[4]) },
		sysFstatat:            func(c *call) error { return c.stat(c.pathAt(0), c.int(3), c.args[2]) },
		unix.SYS_RT_SIGACTION: func(c *call) error { return c.restartOnSIGCHLD(c.args[1]) },
		unix.SYS_CONNECT:      (*call).connect,
		unix.SYS_BIND:         (*call).bind,
	}
	maps.Copy(handlers, legacyHandlers())
	return handlers
}

// chmodTo and chownTo take their values from argument n on.
func (c *call) chmodTo(n int) func(location) error {
	return func(p location) error { return c.chmod(p, c.int(n)) }
}

func (c *call) chownTo(n int) func(location) error {
	return func(p location) error { return c.chown(p, c.int(n), c.int(n+1)) }
}

func (c *call) onPath(arg pathArg, flags int, do func(location) error) error {
	p, err := c.lookup(arg, flags)
	if err != nil {
		return err
	}
	return do(p)
}

func (c *call) onDescriptor(fd int, do func(location) error) error {
	p, err := c.descriptor(fd)
	if err != nil {
		return err
	}
	return do(p)
}

// mayCreate checks a new name against the policy, and sets the umask for creating it.
func (c *call) mayCreate(p location) error {
	switch {
	case p.file != noFD:
		return unix.EEXIST
	case c.checker.LevelOfEntry(p.path) != protect.None:
		return errProtected
	}
	return c.adoptUmask()
}

// mkdir may create a folder on the way to something protected, as an empty one redirects nothing.
func (c *call) mkdir(arg pathArg, mode int) error {
	p, err := c.lookupEntry(arg)
	switch {
	case err != nil:
		return err
	case p.file != noFD:
		return unix.EEXIST
	case c.levelOf(p) != protect.None:
		return errProtected
	}
	if err := c.adoptUmask(); err != nil {
		return err
	}
	return unix.Mkdirat(p.folder, p.name, uint32(mode))
}

func (c *call) newEntry(arg pathArg) (location, error) {
	p, err := c.lookupEntry(arg)
	if err != nil {
		return p, err
	}
	return p, c.mayCreate(p)
}

func (c *call) mknod(arg pathArg, mode, device int) error {
	p, err := c.newEntry(arg)
	if err != nil {
		return err
	}
	return unix.Mknodat(p.folder, p.name, uint32(mode), device)
}

func (c *call) symlink(targetAddress uint64, arg pathArg) error {
	target, err := c.readString(targetAddress)
	if err != nil {
		return err
	}
	p, err := c.newEntry(arg)
	if err != nil {
		return err
	}
	return unix.Symlinkat(target, p.folder, p.name)
}

func (c *call) link(from, to pathArg, flags int) error {
	if flags&unix.AT_SYMLINK_FOLLOW == 0 {
		flags |= unix.AT_SYMLINK_NOFOLLOW
	}
	source, err := c.lookup(from, flags)
	switch {
	case err != nil:
		return err
	case source.file == noFD:
		return unix.ENOENT
	case c.levelOf(source) != protect.None:
		return errProtected
	}
	p, err := c.newEntry(to)
	if err != nil {
		return err
	}
	return unix.Linkat(unix.AT_FDCWD, fdPath(source.file), p.folder, p.name, unix.AT_SYMLINK_FOLLOW)
}

func (c *call) unlink(arg pathArg, flags int) error {
	p, err := c.lookupEntry(arg)
	switch {
	case err != nil:
		return err
	case p.file == noFD:
		return unix.ENOENT
	case c.checker.LevelOfEntry(p.path) != protect.None:
		return errProtected
	}
	return unix.Unlinkat(p.folder, p.name, flags)
}

func (c *call) rename(fromArg, toArg pathArg, flags int) error {
	from, err := c.lookupEntry(fromArg)
	if err != nil {
		return err
	}
	to, err := c.lookupEntry(toArg)
	if err != nil {
		return err
	}
	if from.file == noFD {
		return unix.ENOENT
	}
	if err := c.mayMove(from, to); err != nil {
		return err
	}
	if flags&unix.RENAME_EXCHANGE != 0 {
		if err := c.mayMove(to, from); err != nil {
			return err
		}
	}
	return unix.Renameat2(from.folder, from.name, to.folder, to.name, uint(flags))
}

func (c *call) mayMove(from, to location) error {
	level, err := c.checker.LevelOfMove(from.path, to.path)
	if level != protect.None {
		return errProtected
	}
	return err
}

// chmod refuses to take the owner's access from a folder on the way to a protected path, since the runtime
// could then not reach that path.
func (c *call) chmod(p location, mode int) error {
	if err := c.mayChangeAttributes(p); err != nil {
		return err
	}
	if p.kind == unix.S_IFLNK {
		return unix.EOPNOTSUPP
	}
	if p.kind == unix.S_IFDIR && mode&unix.S_IRWXU != unix.S_IRWXU && c.checker.LevelOfEntry(p.path) != protect.None {
		return errProtected
	}
	return unix.Chmod(fdPath(p.file), uint32(mode))
}

func (c *call) chown(p location, user, group int) error {
	if err := c.mayChangeAttributes(p); err != nil {
		return err
	}
	return unix.Fchownat(p.file, "", user, group, unix.AT_EMPTY_PATH)
}

// mayChangeAttributes checks a chmod or chown. It also checks the sandbox's writable paths, since Landlock
// does not control modes and owners.
func (c *call) mayChangeAttributes(p location) error {
	isFile := filepath.IsAbs(p.path) && statOf(p.file).Nlink > 0
	switch {
	case p.file == noFD:
		return unix.ENOENT
	case !isFile:
		return nil
	case c.levelOf(p) != protect.None:
		return errProtected
	case !c.broker.mayWrite(p.path), p.kind == unix.S_IFCHR:
		return unix.EACCES
	}
	return nil
}

// connect makes a TCP connection on the command's own socket, unless it is to one of Keel's servers. Landlock
// denies the command all TCP connections, so any other call can safely continue. Landlock is not enough
// alone: it knows only ports, and would block a server's port on every other machine too.
func (c *call) connect() error {
	address, err := c.socketAddress()
	if err != nil {
		return errContinue
	}
	to, isInternet := internetAddress(address)
	if !isInternet {
		return errContinue
	}
	pid, err := c.pid()
	if err != nil {
		return err
	}
	socket, err := duplicateFD(pid, c.int(0))
	if err != nil {
		return err
	}
	c.held = append(c.held, socket)
	if protocol, _ := unix.GetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_PROTOCOL); protocol != unix.IPPROTO_TCP {
		return errContinue
	}
	return c.respondLater(func() error {
		if c.policy.IsServer(to) {
			return unix.EACCES
		}
		_, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(socket), uintptr(unsafe.Pointer(&address[0])), uintptr(len(address)))
		if errno != 0 {
			return errno
		}
		return nil
	})
}

// bind keeps a Unix socket from taking a protected name. A command that wins
// the race with it gains only a file that nobody can open.
func (c *call) bind() error {
	address, err := c.socketAddress()
	if err != nil || binary.NativeEndian.Uint16(address) != unix.AF_UNIX {
		return errContinue
	}
	path, _, _ := bytes.Cut(address[2:], []byte{0})
	p, err := c.resolve(unix.AT_FDCWD, string(path), false)
	if err != nil {
		return errContinue
	}
	if err := c.mayCreate(p); errors.Is(err, errProtected) {
		return errProtected
	}
	return errContinue
}

// socketAddress copies the address of connect or bind. It has at least a family.
func (c *call) socketAddress() ([]byte, error) {
	const shortest, longest = 2, 128
	size := c.int(2)
	if size < shortest || size > longest {
		return nil, unix.EINVAL
	}
	address, err := c.read(c.args[1], size)
	if err == nil && len(address) < size {
		err = unix.EFAULT
	}
	return address, err
}

// internetAddress reads a struct sockaddr_in or sockaddr_in6.
func internetAddress(raw []byte) (_ netip.AddrPort, ok bool) {
	var addr netip.Addr
	family := binary.NativeEndian.Uint16(raw)
	switch {
	case family == unix.AF_INET && len(raw) >= 8:
		addr = netip.AddrFrom4([4]byte(raw[4:]))
	case family == unix.AF_INET6 && len(raw) >= 24:
		addr = netip.AddrFrom16([16]byte(raw[8:]))
	default:
		return netip.AddrPort{}, false
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(raw[2:])), true
}

// duplicateFD copies a descriptor of another process into this one.
func duplicateFD(pid, fd int) (int, error) {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(process)
	return unix.PidfdGetfd(process, fd, 0)
}

const (
	// flagsOffset is that of sa_flags in the kernel's struct sigaction.
	flagsOffset = 8
	saRestart   = 0x10000000
)

// restartOnSIGCHLD adds SA_RESTART to a handler of SIGCHLD. A signal interrupts a call that waits for the broker,
// and no program expects that of stat: in dash, `[ -f file ]` would be false whenever a background job ended just then.
func (c *call) restartOnSIGCHLD(action uint64) error {
	data, err := c.read(action+flagsOffset, 8)
	if err != nil || len(data) < 8 {
		return errContinue // It only asks for the present handler, or the kernel will refuse it.
	}
	flags := binary.NativeEndian.Uint64(data) | saRestart
	_ = writeValue(c, action+flagsOffset, &flags) // In memory that is read-only it stays as it is.
	return errContinue
}
