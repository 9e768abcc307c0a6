package files

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"unicode/utf8"

	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools/protect"
)

type writeArgs struct {
	Path    string `json:"path" jsonschema:"the file, relative to the workspace"`
	Content string `json:"content" jsonschema:"all that the file is to hold"`
}

func (w *workspace) writeFile(ctx context.Context, args writeArgs) (string, error) {
	size, err := w.saveFrom(ctx, args.Path, func(file entry) (io.Reader, error) {
		if file.info == nil {
			return strings.NewReader(args.Content), nil
		}
		original, err := file.readStart(ctx, maxEditBytes)
		if err != nil {
			return nil, err
		}
		if len(original) == maxEditBytes { // A character that is cut in two would seem not to be UTF-8.
			original = []byte(text.Prefix(string(original), maxEditBytes-utf8.UTFMax))
		}
		content, err := inFormatOf(original, args.Content)
		return bytes.NewReader(content), pathError(args.Path, err)
	})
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

// save creates or replaces a file with bytes that are not text, so that a crash leaves all of them or none.
func (w *workspace) save(ctx context.Context, path string, content io.Reader) (int64, error) {
	return w.saveFrom(ctx, path, func(entry) (io.Reader, error) { return content, nil })
}

// saveFrom is like save, for content that depends on the file that it replaces.
func (w *workspace) saveFrom(ctx context.Context, path string, contentFor func(entry) (io.Reader, error)) (size int64, err error) {
	unlock, err := w.lock(ctx)
	if err != nil {
		return 0, err
	}
	defer unlock()
	file, err := w.writable(path)
	if err != nil {
		return 0, err
	}
	content, err := contentFor(file)
	if err != nil {
		return 0, err
	}
	_, err = w.replaceAtomically([]entry{file}, func(_ int, temp string) (err error) {
		size, err = w.writeDraft(ctx, temp, file, content)
		return pathError(path, err)
	})
	return size, err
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
	if target, err := w.entry(name); err == nil && target.info.Mode().IsRegular() && source.info.Mode().IsRegular() {
		return fmt.Sprintf("Copied %s to %s.", source.name, name), w.copyOnto(ctx, source, target)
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

// copyOnto replaces only the content of target, as cp does.
func (w *workspace) copyOnto(ctx context.Context, source, target entry) error {
	file, err := source.open()
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = w.replaceAtomically([]entry{target}, func(_ int, temp string) error {
		_, err := w.writeDraft(ctx, temp, target, file)
		return pathError(target.name, err)
	})
	return err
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
	mode := e.info.Mode().Perm()
	_, err = w.create(ctx, name, mode, file, func(made *os.File) error {
		return made.Chmod(mode) // The umask may have narrowed it.
	})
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
