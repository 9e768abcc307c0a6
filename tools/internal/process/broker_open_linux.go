package process

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/tools/protect"
)

const (
	// tmpFile is the bit that O_TMPFILE has besides O_DIRECTORY.
	tmpFile = unix.O_TMPFILE &^ unix.O_DIRECTORY
	// ownFlags are for each descriptor that the broker opens.
	ownFlags = unix.O_CLOEXEC | unix.O_NOCTTY
)

func (c *call) open(arg pathArg, flags, mode int) error {
	exclusive := flags&unix.O_CREAT != 0 && flags&unix.O_EXCL != 0
	lookupFlags := 0
	if exclusive || flags&unix.O_NOFOLLOW != 0 {
		lookupFlags = unix.AT_SYMLINK_NOFOLLOW
	}
	p, err := c.lookup(arg, lookupFlags)
	switch {
	case err != nil:
		return err
	case p.file == noFD && flags&unix.O_CREAT == 0:
		return unix.ENOENT
	case p.file == noFD:
		err := c.create(p, flags, mode)
		if errors.Is(err, unix.EEXIST) && !exclusive { // Another process was first, and its file has not been checked yet.
			c.closeHeld()
			return c.open(arg, flags, mode)
		}
		return err
	case exclusive:
		return unix.EEXIST
	case p.kind == unix.S_IFLNK && flags&unix.O_DIRECTORY == 0:
		return unix.ELOOP
	case p.kind != unix.S_IFDIR && flags&unix.O_DIRECTORY != 0:
		return unix.ENOTDIR
	}
	return c.openExisting(p, flags, mode)
}

func (c *call) create(p location, flags, mode int) error {
	if err := c.mayCreate(p); err != nil {
		return err
	}
	fd, err := unix.Openat(p.folder, p.name, flags|unix.O_EXCL|ownFlags, uint32(mode))
	if err != nil {
		return err
	}
	return c.returnFD(fd, flags)
}

func (c *call) openExisting(p location, flags, mode int) error {
	reopen := func() error {
		fd, err := unix.Open(fdPath(p.file), flags&^unix.O_NOFOLLOW|ownFlags, uint32(mode))
		if err != nil {
			return err
		}
		return c.returnFD(fd, flags)
	}
	changes := flags&(unix.O_ACCMODE|unix.O_TRUNC) != 0
	switch {
	case changes && c.levelOf(p) != protect.None:
		return errProtected
	case !changes && c.isSecret(p):
		return c.openSecret(p, flags)
	case p.kind == unix.S_IFIFO && c.broker.mayWrite(p.path):
		return c.respondLater(reopen) // It waits for the other end, which the broker may have yet to open.
	case flags&tmpFile != 0:
		if err := c.adoptUmask(); err != nil {
			return err
		}
	}
	return reopen()
}

// truncate opens the file, since early versions of Landlock let any be cut short by its path.
func (c *call) truncate(arg pathArg, size int64) error {
	p, err := c.lookup(arg, 0)
	switch {
	case err != nil:
		return err
	case p.file == noFD:
		return unix.ENOENT
	case c.levelOf(p) != protect.None:
		return errProtected
	}
	fd, err := unix.Open(fdPath(p.file), unix.O_WRONLY|unix.O_NONBLOCK|ownFlags, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return unix.Ftruncate(fd, size)
}

// levelOf returns the protection of a location. What has no path, such as a pipe, has none.
func (c *call) levelOf(p location) protect.Level {
	if !filepath.IsAbs(p.path) {
		return protect.None
	}
	return c.checker.LevelOf(p.path)
}

// A command that reads a secret gets an empty placeholder, since an error would stop a search or a build that
// merely comes across the file. Both stat and open answer with the placeholder, because cp, tar and rsync
// compare the two.
//
// Git gets no placeholder for a file, or it would commit the file as empty. It sees the real stat, and is
// refused the content.

// maxPlaceholders bounds the descriptors that a broker keeps.
const maxPlaceholders = 256

func (c *call) isSecret(p location) bool { return filepath.IsAbs(p.path) && c.checker.IsSecret(p.path) }

// fromGit reports whether the calling process is named git. Faking that gains a command only a file's size.
func (c *call) fromGit() bool {
	name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", c.tid)) // A caller that has gone needs no answer.
	return string(name) == "git\n" || strings.HasPrefix(string(name), "git-")
}

// openSecret answers a call that opens a secret for reading.
func (c *call) openSecret(p location, flags int) error {
	if p.kind != unix.S_IFDIR && c.fromGit() {
		return unix.EACCES
	}
	placeholder, err := c.placeholder(p)
	if err != nil {
		return err
	}
	fd, err := unix.Open(fdPath(placeholder), unix.O_RDONLY|ownFlags, 0)
	if err != nil {
		return err
	}
	return c.returnFD(fd, flags)
}

// placeholder returns a descriptor that the caller must not close.
func (c *call) placeholder(p location) (int, error) {
	if p.kind == unix.S_IFDIR {
		empty := filepath.Join(c.broker.sandbox.Protection.TempDir, ".empty")
		_ = os.Mkdir(empty, 0o700) // It exists, unless this is the first.
		fd, err := c.hold(unix.AT_FDCWD, empty, unix.O_DIRECTORY|unix.O_NOFOLLOW)
		if err != nil {
			return noFD, unix.EACCES
		}
		return fd, nil
	}
	placeholders := c.broker.placeholders
	if fd, found := placeholders[p.path]; found {
		return fd, nil
	}
	if len(placeholders) == maxPlaceholders {
		for _, fd := range placeholders {
			unix.Close(fd)
		}
		clear(placeholders)
	}
	fd, err := emptyFile(statOf(p.file))
	if err == nil {
		placeholders[p.path] = fd
	}
	return fd, err
}

// emptyFile returns a sealed, empty file in memory. It has the original's mode and times, or make would
// rebuild all that depends on it at each command.
func emptyFile(original unix.Stat_t) (int, error) {
	fd, err := unix.MemfdCreate("hidden", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return noFD, err
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_WRITE|unix.F_SEAL_GROW|unix.F_SEAL_SHRINK); err != nil {
		unix.Close(fd)
		return noFD, err
	}
	// The placeholder works without these too.
	_ = unix.Fchmod(fd, original.Mode&0o777|unix.S_IRUSR)
	_ = unix.UtimesNano(fdPath(fd), []unix.Timespec{original.Atim, original.Mtim})
	return fd, nil
}

// statTarget returns the placeholder that a stat must describe, or errContinue. The kernel can answer all
// other calls: a command that swaps the path meanwhile learns only a file's size.
func (c *call) statTarget(arg pathArg, flags int) (int, error) {
	if c.fromGit() {
		return noFD, errContinue
	}
	p, err := c.lookup(arg, flags)
	if err != nil || p.file == noFD || p.kind == unix.S_IFLNK || !c.isSecret(p) {
		return noFD, errContinue
	}
	return c.placeholder(p)
}

func (c *call) stat(arg pathArg, flags int, result uint64) error {
	fd, err := c.statTarget(arg, flags)
	if err != nil {
		return err
	}
	stat := statOf(fd)
	return writeValue(c, result, &stat)
}

func (c *call) statx(arg pathArg, flags, mask int, result uint64) error {
	fd, err := c.statTarget(arg, flags)
	if err != nil {
		return err
	}
	var stat unix.Statx_t
	if err := unix.Statx(fd, "", unix.AT_EMPTY_PATH, mask, &stat); err != nil {
		return err
	}
	return writeValue(c, result, &stat)
}
