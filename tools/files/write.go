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

	"github.com/keel-agents/keel/internal/protect"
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
		err = e.checkRegular()
	}
	if err != nil {
		return e, err
	}
	return e, w.checkChange(e.name, w.checker.LevelOfEntry(w.abs(e.name)))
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
	_, err = w.replaceAtomically([]entry{file}, func(_ int, temp string) (err error) {
		size, err = w.create(ctx, temp, file.info, content)
		return pathError(path, err)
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

func (w *workspace) makeFolder(name string) error { return pathError(name, w.root.MkdirAll(name)) }

func (w *workspace) move(from, to string) error {
	if err := w.root.Rename(from, to); err != nil {
		return pathError(to, err)
	}
	w.flush(path.Dir(to))
	return nil
}

// flush syncs a folder, so that its entries survive a power cut. It does nothing on systems that cannot.
func (w *workspace) flush(name string) {
	if folder, err := w.root.Open(name); err == nil {
		_ = folder.Sync()
		folder.Close()
	}
}

var errWholeWorkspace = errors.New("the workspace itself cannot be removed, moved or copied")

type rmArgs struct {
	Path      string `json:"path" jsonschema:"relative to the workspace"`
	Recursive bool   `json:"recursive,omitempty" jsonschema:"remove a folder with all that it holds"`
}

type transferArgs struct {
	Path        string `json:"path" jsonschema:"the file or folder, relative to the workspace"`
	Destination string `json:"destination" jsonschema:"the whole new path, with its name; missing folders are created"`
	Overwrite   bool   `json:"overwrite,omitempty" jsonschema:"replace a file that is at the destination"`
}

func (w *workspace) mkdir(_ context.Context, args pathArgs) (string, error) {
	name, err := w.resolve(args.Path)
	if err != nil {
		return "", err
	}
	if err := w.checkChange(name, w.checker.LevelOf(w.abs(name))); err != nil {
		return "", err
	}
	return fmt.Sprintf("The folder %s is there.", name), w.makeFolder(name)
}

func (w *workspace) rm(ctx context.Context, args rmArgs) (string, error) {
	unlock, err := w.lock(ctx)
	if err != nil {
		return "", err
	}
	defer unlock()
	e, err := w.findEntry(args.Path)
	if err != nil {
		return "", err
	}
	remove := (*os.Root).Remove
	if args.Recursive {
		remove = (*os.Root).RemoveAll
	}
	if err := w.checkTransfer(w.checker.LevelOfMove, e.name, e.name); err != nil {
		return "", err
	}
	err = w.root.At(e.name, remove)
	if errors.Is(err, fs.ErrExist) {
		return "", fmt.Errorf("%s is not empty; to remove all that it holds, set recursive", e)
	}
	return fmt.Sprintf("Removed %s.", e), pathError(e.name, err)
}

func (w *workspace) rename(ctx context.Context, args transferArgs) (string, error) {
	unlock, err := w.lock(ctx)
	if err != nil {
		return "", err
	}
	defer unlock()
	source, err := w.findEntry(args.Path)
	if err != nil {
		return "", err
	}
	name, err := w.destination(w.checker.LevelOfMove, source, args)
	if err != nil {
		return "", err
	}
	if err := w.makeFolder(path.Dir(name)); err != nil {
		return "", err
	}
	return fmt.Sprintf("Renamed %s to %s.", source.name, name), w.move(source.name, name)
}

func (w *workspace) copy(ctx context.Context, args transferArgs) (string, error) {
	unlock, err := w.lock(ctx)
	if err != nil {
		return "", err
	}
	defer unlock()
	source, err := w.find(args.Path)
	if err != nil {
		return "", err
	}
	name, err := w.destination(w.checker.LevelOfCopy, source, args)
	if err != nil {
		return "", err
	}
	_, err = w.replaceAtomically([]entry{{name: name}}, func(_ int, temp string) error {
		return source.walk(ctx, func(e entry, err error) error {
			if err != nil {
				return err
			}
			if w.isSecret(e) { // A hard link can give a secret any name.
				return errPrivate(e.name)
			}
			return w.copyEntry(ctx, e, temp+strings.TrimPrefix(e.name, source.name))
		})
	})
	return fmt.Sprintf("Copied %s to %s.", source.name, name), err
}

func (w *workspace) copyEntry(ctx context.Context, e entry, name string) error {
	switch mode := e.info.Mode(); mode.Type() {
	case fs.ModeDir:
		return pathError(e.name, w.root.At(name, func(folder *os.Root, base string) error { return folder.Mkdir(base, mode.Perm()|0o700) }))
	case fs.ModeSymlink: // It stays a link, since what it leads to may be off limits.
		return pathError(e.name, e.parent.At(e.local, func(from *os.Root, link string) error {
			target, err := from.Readlink(link)
			if err != nil {
				return err
			}
			return w.root.At(name, func(folder *os.Root, base string) error { return folder.Symlink(target, base) })
		}))
	}
	file, err := e.open()
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = w.create(ctx, name, e.info, file)
	return pathError(e.name, err)
}

// transferLevel is [protect.Checker.LevelOfMove] or [protect.Checker.LevelOfCopy].
type transferLevel func(from, to string) (protect.Level, error)

// destination checks both ends of a rename or copy, and returns the destination's name.
func (w *workspace) destination(levelOf transferLevel, source entry, args transferArgs) (string, error) {
	existing, err := w.findEntry(args.Destination)
	name := existing.name
	switch {
	case source.name == ".":
		return "", errWholeWorkspace
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return "", err
	case name == source.name, source.info.IsDir() && w.isInside(name, source):
		return "", fmt.Errorf("%s cannot go onto or into itself", args.Path)
	case err == nil && existing.info.IsDir() && !existing.is(source),
		err != nil && !source.info.IsDir() && strings.HasSuffix(args.Destination, "/"):
		return "", fmt.Errorf("%s is a folder; give the whole new path, such as %s", name, path.Join(name, source.info.Name()))
	case err == nil && !args.Overwrite && !existing.is(source):
		return "", fmt.Errorf("%s exists; to replace it, set overwrite", name)
	}
	return existing.name, w.checkTransfer(levelOf, source.name, existing.name)
}

// isInside reports whether name is under folder. It compares files and not names, since a folder may have
// several spellings.
func (w *workspace) isInside(name string, folder entry) bool {
	for above := path.Dir(name); above != "."; above = path.Dir(above) {
		if info, err := w.root.Lstat(above); err == nil && os.SameFile(info, folder.info) {
			return true
		}
	}
	return false
}

func (w *workspace) checkTransfer(levelOf transferLevel, from, to string) error {
	if from == "." {
		return errWholeWorkspace
	}
	level, err := levelOf(w.abs(from), w.abs(to))
	if err != nil {
		return pathError(from, err)
	}
	if from != to {
		from += " or " + to
	}
	return w.checkChange(from, level)
}
