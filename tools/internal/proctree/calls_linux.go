package proctree

import (
	"maps"

	"golang.org/x/sys/unix"
)

// brokered returns the handlers of the broker's system calls, by number.
func brokered() map[uint32]handler {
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
		unix.SYS_RT_SIGACTION: func(c *call) error { return c.restartAfterChildren(c.args[1]) },
		unix.SYS_CONNECT:      (*call).connect,
		unix.SYS_BIND:         (*call).bind,
	}
	maps.Copy(handlers, olderCalls())
	return handlers
}

// chmodTo and chownTo take their values from argument n on.
func (c *call) chmodTo(n int) func(place) error {
	return func(p place) error { return c.chmod(p, c.int(n)) }
}

func (c *call) chownTo(n int) func(place) error {
	return func(p place) error { return c.chown(p, c.int(n), c.int(n+1)) }
}

func (c *call) onPath(arg pathArg, flags int, do func(place) error) error {
	p, err := c.lookup(arg, flags)
	if err != nil {
		return err
	}
	return do(p)
}

func (c *call) onDescriptor(fd int, do func(place) error) error {
	p, err := c.descriptor(fd)
	if err != nil {
		return err
	}
	return do(p)
}
