package files

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"
)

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
	remove := w.root.Remove
	if args.Recursive {
		remove = w.root.RemoveAll
	}
	if err := w.mustBeMovable(ctx, e); err != nil {
		return "", err
	}
	err = remove(e.name)
	if errors.Is(err, fs.ErrExist) {
		return "", fmt.Errorf("%s is not empty; to remove all that it holds, set recursive", e)
	}
	return fmt.Sprintf("Removed %s.", e), describe(e.name, err)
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
	name, err := w.destination(ctx, source, args)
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
	name, err := w.destination(ctx, source, args)
	if err != nil {
		return "", err
	}
	d, err := w.newDraft(name)
	if err != nil {
		return "", err
	}
	defer d.discard()
	err = source.walk(ctx, func(e entry, err error) error {
		if err != nil {
			return err
		}
		return w.copyEntry(ctx, e, d.temp+strings.TrimPrefix(e.name, source.name))
	})
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("Copied %s to %s.", source.name, name), d.commit()
}

func (w *workspace) copyEntry(ctx context.Context, e entry, name string) error {
	switch mode := e.info.Mode(); mode.Type() {
	case fs.ModeDir:
		return describe(e.name, w.root.Mkdir(name, mode.Perm()|0o700))
	case fs.ModeSymlink: // It stays a link, since what it leads to may be off limits.
		target, err := w.root.Readlink(e.name)
		if err == nil {
			err = w.root.Symlink(target, name)
		}
		return describe(e.name, err)
	}
	file, err := e.open()
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = w.create(ctx, name, e.info, file)
	return describe(e.name, err)
}

// destination checks both ends of a rename or copy, and names the far one.
func (w *workspace) destination(ctx context.Context, source entry, args transferArgs) (string, error) {
	if err := w.mustBeMovable(ctx, source); err != nil {
		return "", err
	}
	existing, err := w.findEntry(args.Destination)
	switch name := existing.name; {
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return "", err
	case name == source.name, source.info.IsDir() && within(w.abs(path.Dir(name)), w.abs(source.name)):
		return "", fmt.Errorf("%s cannot go onto or into itself", args.Path)
	case err == nil && existing.info.IsDir() && !existing.is(source),
		err != nil && !source.info.IsDir() && strings.HasSuffix(args.Destination, "/"):
		return "", fmt.Errorf("%s is a folder; give the whole new path, such as %s", name, path.Join(name, source.info.Name()))
	case w.private.under(w.abs(name)):
		return "", fmt.Errorf("%s is the place of something that is private to Keel", name)
	case err == nil && !args.Overwrite && !existing.is(source):
		return "", fmt.Errorf("%s exists; to replace it, set overwrite", name)
	}
	return existing.name, nil
}

// mustBeMovable refuses the workspace itself, and a folder that holds something private.
func (w *workspace) mustBeMovable(ctx context.Context, top entry) error {
	if top.name == "." {
		return errors.New("the workspace itself cannot be removed, moved or copied")
	}
	holdsPrivate := fmt.Errorf("%s holds something that is private to Keel", top.name)
	if w.private.under(w.abs(top.name)) || w.private.reachedThrough(w.abs(top.name)) {
		return holdsPrivate
	}
	return top.walk(ctx, func(e entry, err error) error {
		if err == nil && w.private.hides(e.info) {
			return holdsPrivate
		}
		return err
	})
}
