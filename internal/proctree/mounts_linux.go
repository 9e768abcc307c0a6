package proctree

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// Landlock only grants, and cannot take back a path inside one that it granted.
// Mounts can, and Landlock then forbids the command to undo them.

func unshare(attr *syscall.SysProcAttr, network bool) {
	attr.Cloneflags = unix.CLONE_NEWNS
	if !network {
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

// mountOver protects the sandbox's paths, except any that holds the folder to run in.
func mountOver(s *Sandbox, dir string) error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	dir, _ = filepath.EvalSymlinks(dir) // If it is missing, changing to it says so.
	holdsDir := func(path string) bool { return Within(path, dir) }
	hidden := slices.DeleteFunc(resolve(s.Hidden), holdsDir)
	readOnly := slices.DeleteFunc(resolve(s.ReadOnly), holdsDir)

	// A mount point cannot be renamed. Otherwise one command could move the folder
	// of a hidden file, and the next would find it in the open.
	for _, folder := range foldersBetween(resolve(s.Write), slices.Concat(hidden, readOnly)) {
		if err := bind(folder, folder); err != nil {
			return err
		}
	}
	for _, path := range readOnly {
		if err := bindReadOnly(path, path); err != nil {
			return err
		}
	}
	for _, path := range hidden {
		if err := hide(path); err != nil {
			return fmt.Errorf("hide %s: %w", path, err)
		}
	}
	return nil
}

// resolve follows links, and leaves out the paths that cannot be reached.
func resolve(paths []string) []string {
	var resolved []string
	for _, path := range paths {
		if path, err := filepath.EvalSymlinks(path); err == nil {
			resolved = append(resolved, path)
		}
	}
	slices.Sort(resolved)
	return slices.Compact(resolved)
}

// foldersBetween returns the folders that are below a root and above a path, outermost first.
func foldersBetween(roots, paths []string) []string {
	var folders []string
	for _, root := range roots {
		for _, path := range paths {
			for dir := filepath.Dir(path); dir != root && Within(root, dir); dir = filepath.Dir(dir) {
				folders = append(folders, dir)
			}
		}
	}
	slices.Sort(folders)
	return slices.Compact(folders)
}

func hide(path string) error {
	info, err := os.Stat(path)
	if os.IsNotExist(err) {
		return nil // It was in a folder that is hidden already.
	} else if err != nil {
		return err
	}
	if info.IsDir() {
		return unix.Mount("tmpfs", path, "tmpfs", unix.MS_RDONLY, "")
	}
	// A device such as /dev/null would make git and tar fail on the whole folder.
	empty, err := os.CreateTemp("", "keel-empty-")
	if err != nil {
		return err
	}
	defer os.Remove(empty.Name())
	defer empty.Close()
	return bindReadOnly(empty.Name(), path)
}

func bind(source, target string) error {
	return unix.Mount(source, target, "", unix.MS_BIND|unix.MS_REC, "")
}

func bindReadOnly(source, target string) error {
	if err := bind(source, target); err != nil {
		return err
	}
	return unix.MountSetattr(unix.AT_FDCWD, target, unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
}
