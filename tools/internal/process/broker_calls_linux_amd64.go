package process

import "golang.org/x/sys/unix"

const (
	auditArch  = unix.AUDIT_ARCH_X86_64
	sysFstatat = unix.SYS_NEWFSTATAT
)

// openFlags returns which argument has the flags, for each call that opens a file.
func openFlags() map[uint32]uint32 { return map[uint32]uint32{unix.SYS_OPENAT: 2, unix.SYS_OPEN: 1} }

// legacyHandlers are the forms that newer processors lack.
func legacyHandlers() map[uint32]handler {
	return map[uint32]handler{
		unix.SYS_OPEN:     func(c *call) error { return c.open(c.path(0), c.int(1), c.int(2)) },
		unix.SYS_CREAT:    func(c *call) error { return c.open(c.path(0), unix.O_CREAT|unix.O_WRONLY|unix.O_TRUNC, c.int(1)) },
		unix.SYS_STAT:     func(c *call) error { return c.stat(c.path(0), 0, c.args[1]) },
		unix.SYS_LSTAT:    func(c *call) error { return c.stat(c.path(0), unix.AT_SYMLINK_NOFOLLOW, c.args[1]) },
		unix.SYS_MKDIR:    func(c *call) error { return c.mkdir(c.path(0), c.int(1)) },
		unix.SYS_MKNOD:    func(c *call) error { return c.mknod(c.path(0), c.int(1), c.int(2)) },
		unix.SYS_SYMLINK:  func(c *call) error { return c.symlink(c.args[0], c.path(1)) },
		unix.SYS_LINK:     func(c *call) error { return c.link(c.path(0), c.path(1), 0) },
		unix.SYS_UNLINK:   func(c *call) error { return c.unlink(c.path(0), 0) },
		unix.SYS_RMDIR:    func(c *call) error { return c.unlink(c.path(0), unix.AT_REMOVEDIR) },
		unix.SYS_RENAME:   func(c *call) error { return c.rename(c.path(0), c.path(1), 0) },
		unix.SYS_RENAMEAT: func(c *call) error { return c.rename(c.pathAt(0), c.pathAt(2), 0) },
		unix.SYS_CHMOD:    func(c *call) error { return c.onPath(c.path(0), 0, c.chmodTo(1)) },
		unix.SYS_CHOWN:    func(c *call) error { return c.onPath(c.path(0), 0, c.chownTo(1)) },
		unix.SYS_LCHOWN:   func(c *call) error { return c.onPath(c.path(0), unix.AT_SYMLINK_NOFOLLOW, c.chownTo(1)) },
	}
}
