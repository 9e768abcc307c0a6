package process

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/internal/protect"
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
	case p.file == missing && flags&unix.O_CREAT == 0:
		return unix.ENOENT
	case p.file == missing:
		err := c.create(p, flags, mode)
		if errors.Is(err, unix.EEXIST) && !exclusive { // Another process was first, and what it made is yet to be judged.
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

func (c *call) create(p place, flags, mode int) error {
	if err := c.mayCreate(p); err != nil {
		return err
	}
	fd, err := unix.Openat(p.folder, p.name, flags|unix.O_EXCL|ownFlags, uint32(mode))
	if err != nil {
		return err
	}
	return c.give(fd, flags)
}

func (c *call) openExisting(p place, flags, mode int) error {
	reopen := func() error {
		fd, err := unix.Open(ownLink(p.file), flags&^unix.O_NOFOLLOW|ownFlags, uint32(mode))
		if err != nil {
			return err
		}
		return c.give(fd, flags)
	}
	switch changes := flags&(unix.O_ACCMODE|unix.O_TRUNC) != 0; {
	case changes && c.kindOf(p) != protect.None:
		return errWalled
	case !changes && c.isSecret(p):
		return c.openSecret(p, flags)
	case p.kind == unix.S_IFIFO && c.broker.mayWrite(p.path):
		return c.later(reopen) // It waits for the other end, which the broker may have yet to open.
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
	case p.file == missing:
		return unix.ENOENT
	case c.kindOf(p) != protect.None:
		return errWalled
	}
	fd, err := unix.Open(ownLink(p.file), unix.O_WRONLY|unix.O_NONBLOCK|ownFlags, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return unix.Ftruncate(fd, size)
}

// kindOf judges a place. A pipe has none.
func (c *call) kindOf(p place) protect.Level {
	if !filepath.IsAbs(p.path) {
		return protect.None
	}
	return c.checker.LevelOf(p.path)
}

// A secret has a stand-in, since an error would stop a search or a build that only comes across it.
// It is empty. Stat and open both answer with it: cp, tar and rsync compare the two.
//
// Git gets no stand-in for a file, or it would commit that. It has the real stat, and is refused the content.

// maxStandIns bounds the descriptors that a broker keeps.
const maxStandIns = 256

func (c *call) isSecret(p place) bool { return filepath.IsAbs(p.path) && c.checker.IsSecret(p.path) }

// fromGit may be fooled: a command that takes git's name learns only a file's size.
func (c *call) fromGit() bool {
	name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", c.tid)) // A caller that has gone needs no answer.
	return string(name) == "git\n" || strings.HasPrefix(string(name), "git-")
}

// openSecret answers a call that opens a secret for reading.
func (c *call) openSecret(p place, flags int) error {
	if p.kind != unix.S_IFDIR && c.fromGit() {
		return unix.EACCES
	}
	standIn, err := c.standIn(p)
	if err != nil {
		return err
	}
	fd, err := unix.Open(ownLink(standIn), unix.O_RDONLY|ownFlags, 0)
	if err != nil {
		return err
	}
	return c.give(fd, flags)
}

// standIn returns a descriptor that the caller must not close.
func (c *call) standIn(p place) (int, error) {
	if p.kind == unix.S_IFDIR {
		empty := filepath.Join(c.broker.sandbox.Walls.Scratch, ".empty")
		_ = os.Mkdir(empty, 0o700) // It exists, unless this is the first.
		fd, err := c.hold(unix.AT_FDCWD, empty, unix.O_DIRECTORY|unix.O_NOFOLLOW)
		if err != nil {
			return missing, unix.EACCES
		}
		return fd, nil
	}
	standIns := c.broker.standIns
	if fd, found := standIns[p.path]; found {
		return fd, nil
	}
	if len(standIns) == maxStandIns {
		for _, fd := range standIns {
			unix.Close(fd)
		}
		clear(standIns)
	}
	fd, err := emptyFile(statOf(p.file))
	if err == nil {
		standIns[p.path] = fd
	}
	return fd, err
}

// emptyFile returns a file in memory that nobody can write. It has the original's
// mode and times, or make would rebuild all that depends on it at each command.
func emptyFile(original unix.Stat_t) (int, error) {
	fd, err := unix.MemfdCreate("hidden", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return missing, err
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_WRITE|unix.F_SEAL_GROW|unix.F_SEAL_SHRINK); err != nil {
		unix.Close(fd)
		return missing, err
	}
	// Without these it is still a stand-in.
	_ = unix.Fchmod(fd, original.Mode&0o777|unix.S_IRUSR)
	_ = unix.UtimesNano(ownLink(fd), []unix.Timespec{original.Atim, original.Mtim})
	return fd, nil
}

// statTarget returns the stand-in that a stat must describe, or errProceed. The kernel may answer
// all other calls: a command that swaps the path meanwhile learns only a file's size.
func (c *call) statTarget(arg pathArg, flags int) (int, error) {
	if c.fromGit() {
		return missing, errProceed
	}
	p, err := c.lookup(arg, flags)
	if err != nil || p.file == missing || p.kind == unix.S_IFLNK || !c.isSecret(p) {
		return missing, errProceed
	}
	return c.standIn(p)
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
