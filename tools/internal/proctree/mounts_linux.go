package proctree

import (
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// isolate gives a supervisor the namespaces that its sandbox asks for.
func isolate(attr *syscall.SysProcAttr, s *Sandbox) {
	if s == nil || !s.Isolate {
		return
	}
	attr.Cloneflags = unix.CLONE_NEWNS
	if !s.Network {
		attr.Cloneflags |= unix.CLONE_NEWNET
	}
	// Root needs no user namespace, and in one would lose the files of other users.
	if uid, gid := os.Geteuid(), os.Getegid(); uid != 0 {
		attr.Cloneflags |= unix.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{ContainerID: uid, HostID: uid, Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{ContainerID: gid, HostID: gid, Size: 1}}
		attr.AmbientCaps = []uintptr{unix.CAP_SYS_ADMIN}
	}
}

// coverUp mounts over sockets, and folders of them. Landlock then forbids the command to undo that.
func coverUp(paths []string) error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	for _, path := range paths {
		info, err := os.Stat(path)
		switch {
		case err != nil:
			continue // The command cannot reach it either.
		case info.IsDir():
			err = unix.Mount("tmpfs", path, "tmpfs", unix.MS_RDONLY, "")
		default:
			err = unix.Mount(os.DevNull, path, "", unix.MS_BIND, "")
		}
		if err != nil {
			return fmt.Errorf("cover %s: %w", path, err)
		}
	}
	return nil
}
