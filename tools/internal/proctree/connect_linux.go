package proctree

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// connect makes a TCP connection on the command's own socket, unless it is to one of Keel's servers.
// Landlock refuses the command all of TCP, so any other call can proceed. Landlock alone knows only
// ports, and would close a server's port on every other machine too.
func (c *call) connect() error {
	address, err := c.socketAddress()
	if err != nil {
		return errProceed
	}
	to, isInternet := internetAddress(address)
	if !isInternet {
		return errProceed
	}
	pid, err := c.pid()
	if err != nil {
		return err
	}
	socket, err := borrow(pid, c.int(0))
	if err != nil {
		return err
	}
	c.held = append(c.held, socket)
	if protocol, _ := unix.GetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_PROTOCOL); protocol != unix.IPPROTO_TCP {
		return errProceed
	}
	return c.later(func() error {
		if c.rule.IsServer(to) {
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
		return errProceed
	}
	path, _, _ := bytes.Cut(address[2:], []byte{0})
	p, err := c.resolve(unix.AT_FDCWD, string(path), false)
	if err == nil && errors.Is(c.mayCreate(p), errWalled) {
		return errWalled
	}
	return errProceed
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
	switch family := binary.NativeEndian.Uint16(raw); {
	case family == unix.AF_INET && len(raw) >= 8:
		addr = netip.AddrFrom4([4]byte(raw[4:]))
	case family == unix.AF_INET6 && len(raw) >= 24:
		addr = netip.AddrFrom16([16]byte(raw[8:]))
	default:
		return netip.AddrPort{}, false
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(raw[2:])), true
}

// borrow duplicates a descriptor of a process.
func borrow(pid, fd int) (int, error) {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(process)
	return unix.PidfdGetfd(process, fd, 0)
}
