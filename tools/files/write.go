package files

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
)

type writeArgs struct {
	Path    string `json:"path" jsonschema:"the file, relative to the workspace"`
	Content string `json:"content" jsonschema:"all that the file is to hold"`
}

func (w *workspace) writeFile(ctx context.Context, args writeArgs) (string, error) {
	size, err := w.save(ctx, args.Path, strings.NewReader(args.Content))
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("Wrote %d bytes to %s.", size, args.Path), nil
}

// writable returns the file that path leads to. Its info is nil if it is yet to be made.
func (w *workspace) writable(path string) (entry, error) {
	e, err := w.find(path)
	switch {
	case errors.Is(err, fs.ErrNotExist) && strings.HasSuffix(path, "/"):
		return e, fmt.Errorf("%s names a folder; give the file's name too", path)
	case errors.Is(err, fs.ErrNotExist):
		err = nil
	case err == nil:
		err = e.mustBeFile()
	}
	if err != nil {
		return e, err
	}
	return e, w.mayChange(e.name, w.walls.OfEntry(w.abs(e.name)))
}

// save creates or replaces a file, so that a reader or a crash sees all of content or none.
func (w *workspace) save(ctx context.Context, path string, content io.Reader) (size int64, err error) {
	unlock, err := w.lock(ctx)
	if err != nil {
		return 0, err
	}
	defer unlock()
	file, err := w.writable(path)
	if err != nil {
		return 0, err
	}
	_, err = w.put([]entry{file}, func(_ int, temp string) (err error) {
		size, err = w.create(ctx, temp, file.info, content)
		return describe(path, err)
	})
	return size, err
}

// create writes and flushes a new file, with the mode of like unless that is nil.
func (w *workspace) create(ctx context.Context, name string, like fs.FileInfo, content io.Reader) (int64, error) {
	mode := fs.FileMode(0o666)
	if like != nil {
		mode = like.Mode().Perm()
	}
	var file *os.File
	err := w.root.At(name, func(folder *os.Root, base string) (err error) {
		file, err = folder.OpenFile(base, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
		return err
	})
	if err != nil {
		return 0, err
	}
	size, err := io.Copy(file, contextReader{ctx, content})
	if err == nil && like != nil {
		err = file.Chmod(mode) // The umask may have narrowed it.
	}
	if err == nil {
		err = file.Sync()
	}
	return size, errors.Join(err, file.Close())
}

func (w *workspace) makeFolder(name string) error { return describe(name, w.root.MkdirAll(name)) }

func (w *workspace) move(from, to string) error {
	if err := w.root.Rename(from, to); err != nil {
		return describe(to, err)
	}
	w.flush(path.Dir(to))
	return nil
}

// flush makes a folder's names outlast a power cut, on the systems that can.
func (w *workspace) flush(name string) {
	if folder, err := w.root.Open(name); err == nil {
		_ = folder.Sync()
		folder.Close()
	}
}
