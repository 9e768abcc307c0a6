package files

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"path/filepath"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

type globArgs struct {
	Pattern        string `json:"pattern" jsonschema:"such as src/**/*.{js,ts}; * stays in one folder, and ** goes into any"`
	Path           string `json:"path,omitempty" jsonschema:"the folder that the pattern starts in; by default the workspace"`
	IncludeIgnored bool   `json:"include_ignored,omitempty" jsonschema:"also find what git ignores"`
}

func (w *workspace) glob(ctx context.Context, args globArgs) (string, error) {
	whole, foldersOnly := strings.CutSuffix(filepath.ToSlash(args.Pattern), "/")
	if err := checkGlob(whole); err != nil {
		return "", err
	}
	folder, pattern := doublestar.SplitPattern(whole)
	if !filepath.IsAbs(folder) {
		folder = path.Join(args.Path, folder)
	}
	start, err := w.find(folder)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Sprintf("(no matches: %v)", err), nil
	} else if err != nil {
		return "", err
	}

	out := listing{room: w.room()}
	err = w.search(ctx, start, args.IncludeIgnored, func(e entry) error {
		if e.name == start.name {
			return nil
		}
		below := e.below(start)
		if (e.info.IsDir() || !foldersOnly) && doublestar.MatchUnvalidated(pattern, below) && !out.add(e.String()) {
			return fs.SkipAll
		}
		if !strings.Contains(pattern, "**") && strings.Count(below, "/") >= strings.Count(pattern, "/") {
			return fs.SkipDir
		}
		return nil
	})
	return out.result(noMatches(args.IncludeIgnored), "there are more; narrow the pattern"), err
}

func checkGlob(pattern string) error {
	if !doublestar.ValidatePattern(pattern) {
		return fmt.Errorf("%q is not a glob pattern; close each [ and {", pattern)
	}
	return nil
}

func noMatches(includeIgnored bool) string {
	if includeIgnored {
		return "(no matches)"
	}
	return "(no matches outside what git ignores)"
}

// below returns the way to e from a folder that it is in.
func (e entry) below(folder entry) string { return strings.TrimPrefix(e.name, folder.name+"/") }
