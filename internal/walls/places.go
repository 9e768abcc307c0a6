package walls

import (
	"errors"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
)

// maxLinks ends a loop of links.
const maxLinks = 40

// places is a set of paths, under each name that they have.
type places struct {
	names map[string]bool
	// passed is the folders and links on the way to them.
	passed map[string]bool
	// files tells those that exist under any other name: a hard link, a mount, another spelling.
	files []fs.FileInfo
}

// add returns the path's own place, and the one that it leads to.
func (p *places) add(path string) []string {
	if path == "" {
		return nil
	}
	if p.names == nil {
		p.names, p.passed = map[string]bool{}, map[string]bool{}
	}
	own, target := ownPlace(path), p.pass(path)
	p.names[fold(path)], p.names[fold(own)], p.names[fold(target)] = true, true, true
	if info, err := os.Lstat(target); err == nil {
		p.files = append(p.files, info)
	}
	return []string{own, target}
}

// pass notes the way to a path, and returns where that ends.
func (p *places) pass(path string) string {
	target, err := follow(path, func(step string) { p.passed[fold(step)] = true })
	if err != nil {
		return path
	}
	return target
}

func (p *places) has(path string, info fs.FileInfo) bool {
	return p.names[fold(path)] || info != nil && slices.ContainsFunc(p.files, func(file fs.FileInfo) bool { return os.SameFile(file, info) })
}

func (p *places) reachedThrough(path string) bool { return p.passed[fold(path)] }

// Follow returns the place that an absolute path leads to, even if nothing is there.
func Follow(path string) (string, error) { return follow(path, func(string) {}) }

func follow(path string, visit func(step string)) (string, error) {
	at, rest := split(path)
	for links := 0; len(rest) > 0; {
		next := filepath.Join(at, rest[0])
		rest = rest[1:]
		visit(next)
		target, err := os.Readlink(next)
		if err != nil { // It is no link.
			at = longName(next)
			continue
		}
		if links++; links > maxLinks {
			return "", errors.New("too many links")
		}
		root, names := split(target)
		if filepath.IsAbs(target) {
			at = root
		}
		rest = append(names, rest...)
	}
	return at, nil
}

func split(path string) (root string, names []string) {
	volume := filepath.VolumeName(path)
	isSeparator := func(r rune) bool { return r == '/' || r == filepath.Separator }
	return volume + string(filepath.Separator), strings.FieldsFunc(path[len(volume):], isSeparator)
}

// longName spells out a short name of Windows, such as KEEL~1.
func longName(path string) string {
	if runtime.GOOS != "windows" {
		return path
	}
	if long, err := filepath.EvalSymlinks(path); err == nil {
		return long
	}
	return path
}

// resolved leaves "", and a path that loops, as they are.
func resolved(path string) string {
	target, err := Follow(path)
	if err != nil || path == "" {
		return path
	}
	return target
}

// ownPlace follows every link of a path but the last.
func ownPlace(path string) string {
	return filepath.Join(resolved(filepath.Dir(path)), filepath.Base(path))
}

// Within reports whether path is folder, or lies under it. It follows no links.
func Within(folder, path string) bool {
	rel, err := filepath.Rel(folder, path)
	return err == nil && folder != "" && filepath.IsLocal(rel)
}

// upFrom yields a path, and then each folder above it.
func upFrom(path string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for yield(path) && path != filepath.Dir(path) {
			path = filepath.Dir(path)
		}
	}
}

func folderOf(path string) string {
	if path == "" {
		return ""
	}
	return filepath.Dir(path)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
