package files

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	envFile = ".env"
	// maxLinks ends a loop of links.
	maxLinks = 40
)

func errPrivate(path string) error { return fmt.Errorf("%s is private to Keel", path) }

// privacy is where the private paths lead at the time of a call.
type privacy struct {
	given  []string      // Absolute, with their links.
	places []string      // They need not exist.
	files  []fs.FileInfo // Those that do.
}

func locatePrivate(workspace string, paths []string) privacy {
	var p privacy
	for _, path := range append([]string{filepath.Join(workspace, envFile)}, paths...) {
		if path == "" {
			continue
		}
		if abs, err := filepath.Abs(path); err == nil {
			path = abs
		}
		target, aliases, err := follow(path)
		if err != nil {
			target = path
		}
		p.given = append(p.given, path)
		p.places = append(append(p.places, target), aliases...)
	}
	for _, place := range p.places {
		if info, err := os.Lstat(place); err == nil {
			p.files = append(p.files, info)
		}
	}
	return p
}

// covers reports whether an absolute path is private, or in a private folder.
func (p privacy) covers(path string) bool {
	return slices.ContainsFunc(p.places, func(place string) bool { return within(path, place) })
}

// under reports whether something private is, or would be, in a folder.
func (p privacy) under(folder string) bool {
	return slices.ContainsFunc(p.places, func(place string) bool { return within(place, folder) })
}

// reachedThrough reports whether a private path, as it was given, passes through a link.
func (p privacy) reachedThrough(link string) bool {
	return slices.ContainsFunc(p.given, func(path string) bool { return within(path, link) })
}

// hides is a quick covers, for what is found in a folder that is not private.
func (p privacy) hides(info fs.FileInfo) bool {
	return isEnvFile(info.Name()) || slices.ContainsFunc(p.files, func(file fs.FileInfo) bool { return os.SameFile(file, info) })
}

// within reports whether path is folder or lies in it. It compares files, which
// may have several names, and also names, since the files may not exist yet.
func within(path, folder string) bool {
	folderInfo, _ := os.Lstat(folder)
	for ; !sameSpelling(path, folder); path = filepath.Dir(path) {
		if info, err := os.Lstat(path); err == nil && os.SameFile(info, folderInfo) {
			return true
		}
		if path == filepath.Dir(path) {
			return false
		}
	}
	return true
}

// sameSpelling overlooks what macOS or Windows would: case, and dots and spaces at the end.
func sameSpelling(a, b string) bool {
	return strings.EqualFold(strings.TrimRight(a, ". "), strings.TrimRight(b, ". "))
}

func isEnvFile(base string) bool { return sameSpelling(base, envFile) }

func hasEnvFile(path string) bool {
	return slices.ContainsFunc(strings.Split(filepath.ToSlash(path), "/"), isEnvFile)
}

// follow returns the place that an absolute path leads to, even if nothing is
// there, and the links that stand for it on the way.
func follow(path string) (target string, aliases []string, err error) {
	budget := maxLinks
	return followLinks(filepath.Clean(path), &budget)
}

func followLinks(path string, budget *int) (target string, aliases []string, err error) {
	for path != filepath.Dir(path) {
		folder, _, err := followLinks(filepath.Dir(path), budget)
		if err != nil {
			return "", aliases, err
		}
		path = filepath.Join(folder, filepath.Base(path))
		next, err := os.Readlink(path)
		if err != nil {
			break // It is no link.
		}
		if *budget--; *budget < 0 {
			return "", aliases, errors.New("too many links")
		}
		aliases = append(aliases, path)
		if !filepath.IsAbs(next) {
			next = folder + string(filepath.Separator) + next
		}
		// Where the target exists, the system knows best what a ".." in next means.
		if parent, base := filepath.Split(next); parent != "" {
			if resolved, err := filepath.EvalSymlinks(parent); err == nil {
				next = filepath.Join(resolved, base)
			}
		}
		path = filepath.Clean(next)
	}
	// On Windows this also spells out a short name such as KEEL~1.
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		path = resolved
	}
	return path, aliases, nil
}
