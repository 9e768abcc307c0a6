package proctree

import (
	"errors"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/internal/walls"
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
	case changes && c.kindOf(p) != walls.Open:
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
	case c.kindOf(p) != walls.Open:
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
func (c *call) kindOf(p place) walls.Kind {
	if !filepath.IsAbs(p.path) {
		return walls.Open
	}
	return c.walls.Of(p.path)
}
