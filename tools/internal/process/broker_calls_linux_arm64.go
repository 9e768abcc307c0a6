package process

import "golang.org/x/sys/unix"

const (
	auditArch  = unix.AUDIT_ARCH_AARCH64
	sysFstatat = unix.SYS_FSTATAT
)

// openFlags returns which argument has the flags, for each call that opens a file.
func openFlags() map[uint32]uint32 { return map[uint32]uint32{unix.SYS_OPENAT: 2} }

// legacyHandlers are the forms that newer processors lack.
func legacyHandlers() map[uint32]handler {
	return map[uint32]handler{
		unix.SYS_RENAMEAT: func(c *call) error { return c.rename(c.pathAt(0), c.pathAt(2), 0) },
	}
}
