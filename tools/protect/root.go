package protect

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"
)

// errSwapped means that a name passed through a link, or that its file was replaced while it was being
// opened.
var errSwapped = errors.New("it was replaced during the call; try again")

// Root is an open folder in which no link is followed. An [os.Root] follows links that stay inside it, so a
// command could swap one in between the check of a name and its use.
//
// Names are relative, clean and slash-separated. A method that meets a link on the way fails.
type Root struct{ root *os.Root }

// OpenRoot opens a folder.
func OpenRoot(dir string) (Root, error) {
	root, err := os.OpenRoot(dir)
	return Root{root}, err
}

// Close closes the folder.
func (r Root) Close() { _ = r.root.Close() }

// OpenRoot opens a folder in this one.
func (r Root) OpenRoot(name string) (Root, error) {
	first, rest, deeper := strings.Cut(name, "/")
	want, err := r.root.Lstat(first)
	switch {
	case err != nil:
		return Root{}, err
	case want.Mode().Type() == fs.ModeSymlink:
		return Root{}, errSwapped
	case !want.IsDir():
		return Root{}, syscall.ENOTDIR
	}
	folder, err := r.root.OpenRoot(first)
	if err != nil {
		return Root{}, err
	}
	got, err := folder.Stat(".")
	if err != nil || !os.SameFile(want, got) {
		return Root{}, errors.Join(errSwapped, folder.Close())
	}
	if !deeper {
		return Root{folder}, nil
	}
	defer folder.Close()
	return Root{folder}.OpenRoot(rest)
}

// At calls do with the folder that holds name, and with the last element of name. do must not follow that
// element if it is a link.
func (r Root) At(name string, do func(folder *os.Root, base string) error) error {
	if !strings.Contains(name, "/") {
		return do(r.root, name)
	}
	folder, err := r.OpenRoot(path.Dir(name))
	if err != nil {
		return err
	}
	defer folder.Close()
	return do(folder.root, path.Base(name))
}

// Lstat describes a file, folder or link.
func (r Root) Lstat(name string) (info fs.FileInfo, err error) {
	err = r.At(name, func(folder *os.Root, base string) error {
		info, err = folder.Lstat(base)
		return err
	})
	return info, err
}

// Open opens a file or folder for reading. It does not block if the name is a pipe.
func (r Root) Open(name string) (*os.File, error) { return r.OpenFile(name, os.O_RDONLY) }

// OpenFile is like [Root.Open], with another access mode. flag must neither create nor truncate, which would
// take effect before a link is noticed.
func (r Root) OpenFile(name string, flag int) (file *os.File, err error) {
	err = r.At(name, func(folder *os.Root, base string) error {
		file, err = folder.OpenFile(base, flag|syscall.O_NONBLOCK, 0)
		if err != nil {
			return err
		}
		got, statErr := file.Stat()
		want, lstatErr := folder.Lstat(base)
		if statErr != nil || lstatErr != nil || !os.SameFile(want, got) {
			return errors.Join(errSwapped, file.Close())
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return file, nil
}

// MkdirAll creates a folder, and any that are missing above it.
func (r Root) MkdirAll(name string) error {
	first, rest, deeper := strings.Cut(name, "/")
	err := r.root.Mkdir(first, 0o777)
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	folder, err := r.OpenRoot(first)
	if err != nil {
		return err
	}
	defer folder.Close()
	if !deeper {
		return nil
	}
	return folder.MkdirAll(rest)
}
