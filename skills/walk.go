package skills

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/keel-agents/keel/internal/walls"
)

const (
	skillFile = "SKILL.md"
	// clockTick is the coarsest step of a file system's clock, which is FAT's.
	clockTick = 2 * time.Second
)

// stamp tells whether a file or a folder has changed since it was read.
type stamp struct {
	info fs.FileInfo
	// settled is false if it was read so soon after one change that a second could have the same time.
	settled bool
}

func stampOf(info fs.FileInfo) stamp {
	return stamp{info: info, settled: time.Since(info.ModTime()).Abs() > clockTick}
}

func (s stamp) matches(info fs.FileInfo) bool {
	return s.info != nil && s.info.ModTime().Equal(info.ModTime()) && s.info.Size() == info.Size() &&
		s.info.Mode() == info.Mode() && os.SameFile(s.info, info)
}

// place is a path as the user knows it, and the same with its links resolved.
type place struct{ path, real string }

func (p place) join(name string) place {
	return place{path: filepath.Join(p.path, name), real: filepath.Join(p.real, name)}
}

func locate(path string) (place, error) {
	absolute, err := filepath.Abs(path)
	if err != nil {
		return place{}, err
	}
	resolved, err := filepath.EvalSymlinks(absolute)
	return place{path: path, real: resolved}, err
}

// listing is what discovery needs of a folder.
type listing struct {
	stamp
	real string
	// skill is zero if the folder has no SKILL.md, or if that is a link.
	skill   place
	folders []place
	links   []place
}

// walk is one search for SKILL.md files. It lists only the folders that have
// changed since the walk before.
type walk struct {
	before, listings map[string]*listing
	visited          map[string]bool
	links            []place

	// reached is the links, and the folders of the skills that were found by their file alone.
	reached  []string
	found    []place
	problems []Problem
}

// walkRoots follows links last, so that a skill with aliases is known by its own path.
func walkRoots(roots []string, before map[string]*listing) *walk {
	w := &walk{before: before, listings: make(map[string]*listing, len(before)), visited: make(map[string]bool, 2*len(before))}
	for _, path := range roots {
		if root, err := locate(path); err != nil {
			w.report(path, err)
		} else if isFolder(root.real) {
			w.enter(root)
		} else {
			w.addAlone(root)
		}
	}
	for len(w.links) > 0 {
		link := w.links[0]
		w.links = w.links[1:]
		w.follow(link)
	}
	return w
}

func (w *walk) follow(link place) {
	w.reached = append(w.reached, link.real)
	target, err := locate(link.path)
	switch {
	case err == nil && isFolder(target.real):
		if !walls.Within(target.real, link.real) { // A link upward could take in the whole disk.
			w.enter(target)
		}
	case !isSkillFile(filepath.Base(link.path)):
	case err != nil:
		w.add(link) // Reading it will say what is wrong.
	default:
		w.addAlone(target)
	}
}

func (w *walk) firstVisit(p place) bool {
	seen := w.visited[p.real]
	w.visited[p.real] = true
	return !seen
}

func (w *walk) add(file place) {
	if w.firstVisit(file) {
		w.found = append(w.found, file)
	}
}

func (w *walk) addAlone(file place) {
	w.add(file)
	if isSkillFile(filepath.Base(file.real)) {
		w.reached = append(w.reached, filepath.Dir(file.real))
	}
}

func (w *walk) enter(folder place) {
	if !w.firstVisit(folder) {
		return
	}
	l, err := list(folder, w.before[folder.path])
	if err != nil {
		w.report(folder.path, err)
		return
	}
	w.listings[folder.path] = l
	w.links = append(w.links, l.links...)
	if l.skill.path != "" {
		w.add(l.skill)
	}
	for _, inner := range l.folders {
		w.enter(inner)
	}
}

func (w *walk) report(path string, err error) {
	if !errors.Is(err, fs.ErrNotExist) {
		w.problems = append(w.problems, Problem{Path: path, ID: filepath.Base(path), Err: withoutPath(err)})
	}
}

func list(folder place, before *listing) (*listing, error) {
	info, err := os.Stat(folder.real)
	if err != nil {
		return nil, err
	}
	if before != nil && before.settled && before.real == folder.real && before.matches(info) {
		return before, nil
	}
	l := &listing{stamp: stampOf(info), real: folder.real}
	children, err := os.ReadDir(folder.real)
	if err != nil {
		return nil, err
	}
	main := ""
	for _, child := range children { // They are sorted, so SKILL.md comes before skill.md.
		if main == "" && isSkillFile(child.Name()) && !child.IsDir() {
			main = child.Name()
		}
	}
	for _, child := range children {
		switch name := child.Name(); {
		case isIgnored(name), main != "" && isResourceFolder(name):
		case child.IsDir():
			l.folders = append(l.folders, folder.join(name))
		case isSkillFile(name) && name != main:
		case child.Type()&(fs.ModeSymlink|fs.ModeIrregular) != 0: // A junction on Windows is irregular.
			l.links = append(l.links, folder.join(name))
		case name == main:
			l.skill = folder.join(name)
		}
	}
	return l, nil
}

func isSkillFile(name string) bool { return strings.EqualFold(name, skillFile) }

// isIgnored includes the "..data" folders behind a Kubernetes volume's links.
func isIgnored(name string) bool {
	return name == ".git" || name == "node_modules" || strings.HasPrefix(name, "..")
}

func isResourceFolder(name string) bool {
	return name == "references" || name == "templates" || name == "scripts" || name == "assets"
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// withoutPath leaves it to the caller to name the file.
func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}
