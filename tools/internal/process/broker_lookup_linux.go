package process

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/tools/protect"
)

const (
	// noFD is the value of a descriptor that is absent.
	noFD = -1
	// maxLinks is the kernel's own limit.
	maxLinks = 40
	// procRootInode is that of /proc itself.
	procRootInode = 1
)

// location is where one of the command's paths leads. The call holds its descriptors.
type location struct {
	// folder contains name. It is noFD for a file that was reached through a descriptor.
	folder int
	name   string
	// file is noFD if nothing is there. Otherwise kind is its type, the S_IFMT bits.
	file int
	kind uint32
	// path is absolute and passes through no link, or is a word such as "pipe:[7]".
	path string
}

// lookup resolves a path as the kernel would for the command. With AT_SYMLINK_NOFOLLOW
// it stops at a last link, and with AT_EMPTY_PATH an empty path means its folder.
func (c *call) lookup(arg pathArg, flags int) (location, error) {
	path, err := c.readString(arg.address)
	switch {
	case err != nil:
		return location{}, err
	case path == "" && flags&unix.AT_EMPTY_PATH != 0:
		return c.descriptor(arg.from)
	case strings.HasSuffix(path, "/"):
		path += "."
	}
	return c.resolve(arg.from, path, flags&unix.AT_SYMLINK_NOFOLLOW == 0)
}

// lookupEntry is for a call on a name itself, which follows no last link, even before a slash.
func (c *call) lookupEntry(arg pathArg) (location, error) {
	path, err := c.readString(arg.address)
	if err != nil {
		return location{}, err
	}
	if !strings.HasSuffix(path, "/") || strings.Trim(path, "/") == "" {
		return c.resolve(arg.from, path, false)
	}
	p, err := c.resolve(arg.from, strings.TrimRight(path, "/"), false)
	p.name += "/" // The kernel then requires a folder.
	return p, err
}

// descriptor returns what the command has open under a number, or its current folder.
func (c *call) descriptor(fd int) (location, error) {
	file, err := c.holdDescriptor(fd)
	if err != nil {
		return location{}, err
	}
	return withPath(location{folder: noFD, file: file})
}

func (c *call) holdDescriptor(fd int) (int, error) {
	link := fmt.Sprintf("/proc/%d/fd/%d", c.tid, fd)
	if fd == unix.AT_FDCWD {
		link = fmt.Sprintf("/proc/%d/cwd", c.tid)
	}
	held, err := c.hold(unix.AT_FDCWD, link, 0)
	if errors.Is(err, unix.ENOENT) {
		err = unix.EBADF
	}
	return held, err
}

// resolve walks a path one name at a time. It follows links itself, because the kernel would take /proc/self,
// and so /dev/stdin, to mean the broker.
func (c *call) resolve(from int, path string, followLast bool) (p location, err error) {
	if path == "" {
		return p, unix.ENOENT
	}
	if !filepath.IsAbs(path) {
		p.file, err = c.holdDescriptor(from)
		if err != nil {
			return p, err
		}
	}
	for names, links := namesIn(path), 0; len(names) > 0; {
		p.folder, p.name, names = p.file, names[0], names[1:]
		p.file, err = c.hold(p.folder, p.name, unix.O_NOFOLLOW)
		if errors.Is(err, unix.ENOENT) && len(names) == 0 {
			break
		}
		if err != nil {
			return p, err
		}
		if kindOf(p.file) != unix.S_IFLNK || len(names) == 0 && !followLast {
			continue
		}
		if link, secret := c.secretLink(p); secret && len(names) == 0 {
			return link, nil
		}
		links++
		if links > maxLinks {
			return p, unix.ELOOP
		}
		target, err := c.follow(&p)
		if err != nil {
			return p, err
		}
		names = append(namesIn(target), names...)
	}
	return withPath(p)
}

// secretLink treats a link such as app/.env as the secret itself. The policy knows it only by its name, and
// would not protect its target.
func (c *call) secretLink(p location) (_ location, secret bool) {
	if !protect.IsEnvFile(p.name) {
		return p, false
	}
	p, err := withPath(p)
	p.kind = unix.S_IFREG
	return p, err == nil && c.checker.IsSecret(p.path)
}

// namesIn gives an absolute path "/" as its first name, which starts afresh from any folder.
func namesIn(path string) []string {
	names := strings.FieldsFunc(path, func(r rune) bool { return r == '/' })
	if filepath.IsAbs(path) {
		return append([]string{"/"}, names...)
	}
	return names
}

// follow moves p from a link to where the link's target starts, and returns the path that remains from there.
func (c *call) follow(p *location) (target string, err error) {
	inProc := isProc(p.folder)
	if inProc && statOf(p.folder).Ino != procRootInode {
		// A link such as /proc/7/fd/0 leads to the open file itself, whatever it reads as.
		if _, err := pathOf(p.folder); err != nil {
			return "", err
		}
		p.file, err = c.hold(p.folder, p.name, 0)
		p.folder = noFD
		return "", err
	}
	link := p.file
	p.file = p.folder
	switch {
	case inProc && p.name == "self":
		pid, err := c.pid()
		return strconv.Itoa(pid), err
	case inProc && p.name == "thread-self":
		pid, err := c.pid()
		return fmt.Sprintf("%d/task/%d", pid, c.tid), err
	}
	return readLink(link, "")
}

// withPath fills in a location's path and kind.
func withPath(p location) (_ location, err error) {
	if p.file == noFD {
		p.path, err = pathOf(p.folder)
		p.path = filepath.Join(p.path, p.name)
		return p, err
	}
	p.kind = kindOf(p.file)
	p.path, err = pathOf(p.file)
	if statOf(p.file).Nlink == 0 {
		p.path = strings.TrimSuffix(p.path, " (deleted)") // A secret stays one after it is replaced.
	}
	return p, err
}

// pathOf returns the path of an open file. It refuses the supervisor's own entries in /proc, which the kernel
// would let the broker open, and which expose the runtime's environment and the broker's memory.
func pathOf(fd int) (string, error) {
	path, err := readLink(unix.AT_FDCWD, fdPath(fd))
	if err != nil || !isProc(fd) {
		return path, err
	}
	for name := range strings.SplitSeq(path, "/") {
		if _, err := strconv.Atoi(name); err != nil {
			continue
		}
		if _, err := os.Lstat("/proc/self/task/" + name); err == nil {
			return "", unix.EACCES
		}
		break
	}
	return path, nil
}

// fdPath is a path that leads to what the broker has open, wherever that has moved.
func fdPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

func readLink(folder int, name string) (string, error) {
	var target [unix.PathMax]byte
	n, err := unix.Readlinkat(folder, name, target[:])
	if err != nil {
		return "", err
	}
	return string(target[:n]), nil
}

func statOf(fd int) (stat unix.Stat_t) {
	_ = unix.Fstat(fd, &stat) // If the file system fails, so does the call that follows.
	return stat
}

func kindOf(fd int) uint32 { return statOf(fd).Mode & unix.S_IFMT }

func isProc(fd int) bool {
	var system unix.Statfs_t
	err := unix.Fstatfs(fd, &system)
	return err == nil && system.Type == unix.PROC_SUPER_MAGIC
}
