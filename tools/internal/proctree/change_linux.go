package proctree

import (
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/internal/walls"
)

// mayCreate judges a new name, and prepares for its creation.
func (c *call) mayCreate(p place) error {
	switch {
	case p.file != missing:
		return unix.EEXIST
	case c.walls.OfEntry(p.path) != walls.Open:
		return errWalled
	}
	return c.adoptUmask()
}

// mkdir may create a folder on the way to something protected, as an empty one redirects nothing.
func (c *call) mkdir(arg pathArg, mode int) error {
	p, err := c.lookupEntry(arg)
	switch {
	case err != nil:
		return err
	case p.file != missing:
		return unix.EEXIST
	case c.kindOf(p) != walls.Open:
		return errWalled
	}
	if err := c.adoptUmask(); err != nil {
		return err
	}
	return unix.Mkdirat(p.folder, p.name, uint32(mode))
}

func (c *call) newEntry(arg pathArg) (place, error) {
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
	case source.file == missing:
		return unix.ENOENT
	case c.kindOf(source) != walls.Open:
		return errWalled
	}
	p, err := c.newEntry(to)
	if err != nil {
		return err
	}
	return unix.Linkat(unix.AT_FDCWD, ownLink(source.file), p.folder, p.name, unix.AT_SYMLINK_FOLLOW)
}

func (c *call) unlink(arg pathArg, flags int) error {
	p, err := c.lookupEntry(arg)
	switch {
	case err != nil:
		return err
	case p.file == missing:
		return unix.ENOENT
	case c.walls.OfEntry(p.path) != walls.Open:
		return errWalled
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
	if from.file == missing {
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

func (c *call) mayMove(from, to place) error {
	kind, err := c.walls.OfMove(from.path, to.path)
	if kind != walls.Open {
		return errWalled
	}
	return err
}

// chmod keeps the way to what is protected open to its owner, or the runtime could not follow it.
func (c *call) chmod(p place, mode int) error {
	if err := c.maySetRights(p); err != nil {
		return err
	}
	if p.kind == unix.S_IFLNK {
		return unix.EOPNOTSUPP
	}
	if p.kind == unix.S_IFDIR && mode&unix.S_IRWXU != unix.S_IRWXU && c.walls.OfEntry(p.path) != walls.Open {
		return errWalled
	}
	return unix.Chmod(ownLink(p.file), uint32(mode))
}

func (c *call) chown(p place, user, group int) error {
	if err := c.maySetRights(p); err != nil {
		return err
	}
	return unix.Fchownat(p.file, "", user, group, unix.AT_EMPTY_PATH)
}

// maySetRights also checks the sandbox's paths, since Landlock has no say over modes and owners.
func (c *call) maySetRights(p place) error {
	switch isFile := filepath.IsAbs(p.path) && statOf(p.file).Nlink > 0; {
	case p.file == missing:
		return unix.ENOENT
	case !isFile:
		return nil
	case c.kindOf(p) != walls.Open:
		return errWalled
	case !c.broker.mayWrite(p.path), p.kind == unix.S_IFCHR:
		return unix.EACCES
	}
	return nil
}
