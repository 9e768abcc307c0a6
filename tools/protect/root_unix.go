//go:build unix

package protect

import (
	"io/fs"
	"os"
	"path"
	"syscall"

	"golang.org/x/sys/unix"
)

// Rename moves a file, folder or link.
func (r Root) Rename(from, to string) error {
	source, err := r.Open(path.Dir(from))
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := r.Open(path.Dir(to))
	if err != nil {
		return err
	}
	defer target.Close()
	return unix.Renameat(int(source.Fd()), path.Base(from), int(target.Fd()), path.Base(to))
}

// hasHardLinks reports whether a file has hard links. Info may be nil.
func hasHardLinks(info fs.FileInfo) bool {
	return info != nil && info.Mode().IsRegular() && info.Sys().(*syscall.Stat_t).Nlink > 1
}

// LinkCount returns how many names an open file has.
func LinkCount(file *os.File) (int, error) {
	info, err := file.Stat()
	if err != nil {
		return 0, err
	}
	return int(info.Sys().(*syscall.Stat_t).Nlink), nil
}
