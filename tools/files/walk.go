package files

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"iter"
	"path"
	"slices"

	"github.com/keel-agents/keel/internal/walls"
)

// children yields what a folder holds, by name. An error is the last thing yielded.
func (e entry) children(ctx context.Context) iter.Seq2[entry, error] {
	return func(yield func(entry, error) bool) {
		folder, err := e.parent.OpenRoot(e.local)
		if err != nil {
			yield(e, describe(e.name, err))
			return
		}
		defer folder.Close()
		names, err := sortedNames(folder)
		if err != nil {
			yield(e, describe(e.name, err))
			return
		}
		for _, base := range names {
			info, err := folder.Lstat(base)
			if errors.Is(err, fs.ErrNotExist) {
				continue // It was removed just now.
			}
			if err = cmp.Or(ctx.Err(), err); err != nil {
				yield(e, describe(e.name, err))
				return
			}
			if !yield(entry{parent: folder, local: base, name: path.Join(e.name, base), info: info}, nil) {
				return
			}
		}
	}
}

func sortedNames(folder walls.Root) ([]string, error) {
	file, err := folder.Open(".")
	if err != nil {
		return nil, err
	}
	defer file.Close()
	names, err := file.Readdirnames(-1)
	if err != nil {
		return nil, err
	}
	slices.Sort(names)
	return names, nil
}

// walk visits e and all below it, and follows no link. As with [fs.WalkDir], visit
// may return [fs.SkipDir], and is called again for a folder that cannot be read.
func (e entry) walk(ctx context.Context, visit func(entry, error) error) error {
	if err := visit(e, nil); errors.Is(err, fs.SkipDir) {
		return nil
	} else if err != nil || !e.info.IsDir() {
		return err
	}
	for child, err := range e.children(ctx) {
		if err != nil {
			return visit(e, err)
		}
		if err := child.walk(ctx, visit); err != nil {
			return err
		}
	}
	return nil
}

// search is a walk that passes over what is private or cannot be read, .git, and,
// unless includeIgnored is set, what git ignores. It always enters start, which was
// asked for by name. To end it, visit returns [fs.SkipAll].
func (w *workspace) search(ctx context.Context, start entry, includeIgnored bool, visit func(entry) error) error {
	var rules ignoreRules
	if !includeIgnored {
		rules = w.rulesAbove(start.name)
	}
	err := start.walk(ctx, func(e entry, err error) error {
		if err != nil {
			return ctx.Err()
		}
		rules = rules.inForceAt(e.name)
		if e.name != start.name && (e.local == ".git" || w.hides(e) || rules.ignore(e)) {
			return fs.SkipDir
		}
		if err := visit(e); err != nil {
			return err
		}
		if e.info.IsDir() && !includeIgnored {
			rules = w.rulesIn(e, rules)
		}
		return nil
	})
	if errors.Is(err, fs.SkipAll) {
		return nil
	}
	return err
}
