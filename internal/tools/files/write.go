package files

import (
	"context"
	"crypto/rand"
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
		return e, nil
	case err != nil:
		return e, err
	}
	return e, e.mustBeFile()
}

// save creates or replaces a file, so that a reader or a crash sees all of content or none.
func (w *workspace) save(ctx context.Context, path string, content io.Reader) (int64, error) {
	file, err := w.writable(path)
	if err != nil {
		return 0, err
	}
	d, err := w.newDraft(file.name)
	if err != nil {
		return 0, err
	}
	defer d.discard()
	size, err := w.create(ctx, d.temp, file.info, content)
	if err != nil {
		return 0, describe(path, err)
	}
	unlock, err := w.lock(ctx)
	if err != nil {
		return 0, err
	}
	defer unlock()
	return size, d.commit()
}

// create writes and flushes a new file, with the mode of like unless that is nil.
func (w *workspace) create(ctx context.Context, name string, like fs.FileInfo, content io.Reader) (int64, error) {
	mode := fs.FileMode(0o666)
	if like != nil {
		mode = like.Mode().Perm()
	}
	file, err := w.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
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

// draft is a file or folder that is built at temp, and then takes its name in one step.
type draft struct {
	w          *workspace
	temp, name string
}

func (w *workspace) newDraft(name string) (draft, error) {
	temp := path.Join(path.Dir(name), ".keel-"+rand.Text()+".tmp")
	return draft{w: w, temp: temp, name: name}, w.makeFolder(path.Dir(name))
}

func (d draft) commit() error { return d.w.move(d.temp, d.name) }

// discard does nothing after a commit.
func (d draft) discard() { _ = d.w.root.RemoveAll(d.temp) }

func (w *workspace) makeFolder(name string) error {
	return describe(name, w.root.MkdirAll(name, 0o777))
}

func (w *workspace) move(from, to string) error {
	if err := w.root.Rename(from, to); err != nil {
		return describe(to, err)
	}
	// The new name should outlast a power cut, but not every system can flush a folder.
	if folder, err := w.root.OpenFile(path.Dir(to), readFlags, 0); err == nil {
		_ = folder.Sync()
		folder.Close()
	}
	return nil
}
