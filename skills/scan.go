package skills

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/keel-agents/keel/tools/protect"
)

// source is what is known of one SKILL.md.
type source struct {
	stamp
	location
	frontMatter string
	// lastGood is the last version that had no problem, if there was one.
	lastGood *entry
	problem  *Problem
}

// scanner reads skills from disk, and remembers enough to read only what changes.
type scanner struct {
	listings map[string]*listing
	sources  map[string]*source
	linked   []string
	// unreadable is the problems of folders.
	unreadable []Problem
}

// scan reports whether any skill or problem differs from the scan before.
func (s *scanner) scan(roots []string) (changed bool) {
	w := walkRoots(roots, s.listings)
	changed = len(w.found) != len(s.sources) ||
		!slices.EqualFunc(w.problems, s.unreadable, func(a, b Problem) bool { return a.Error() == b.Error() })
	sources := make(map[string]*source, len(w.found))
	for _, now := range s.readAll(w.found) {
		sources[now.path] = now
		changed = changed || now != s.sources[now.path]
	}
	s.listings, s.sources, s.linked, s.unreadable = w.listings, sources, w.linked, w.problems
	return changed
}

// readAll shares a large collection among the processors.
func (s *scanner) readAll(files []location) []*source {
	const leastShare = 64
	sources := make([]*source, len(files))
	share := max(leastShare, len(files)/runtime.GOMAXPROCS(0)+1)
	var readers sync.WaitGroup
	for start := 0; start < len(files); start += share {
		readers.Go(func() {
			for i := start; i < min(start+share, len(files)); i++ {
				sources[i] = read(files[i], s.sources[files[i].path])
			}
		})
	}
	readers.Wait()
	return sources
}

// read parses a SKILL.md. It returns before itself if the file has not changed.
func read(file location, before *source) *source {
	now := &source{location: file}
	info, err := os.Stat(file.real)
	same := before != nil && before.location == file && (err != nil && before.info == nil || err == nil && before.matches(info))
	if same && before.reliable {
		return before
	}
	var doc document
	if err == nil {
		now.stamp = stampOf(info)
		doc, err = readFrontMatter(file.real)
		if err == nil && info.Size() > maxFileBytes {
			doc, err = document{}, errTooLarge
		}
	}
	if _, unreadable := errors.AsType[*os.PathError](err); unreadable {
		now.reliable = false // The error may be transient, so read the file again next time.
	}
	if same && doc.frontMatter == before.frontMatter && (err == nil || before.problem != nil) {
		before.stamp = now.stamp
		return before
	}

	now.frontMatter = doc.frontMatter
	id := cmp.Or(guessID(doc.frontMatter), folderName(file.path))
	if err == nil {
		id, err = now.load(doc)
		if err == nil {
			return now
		}
	}
	now.problem = &Problem{Path: file.path, ID: id, Err: withoutPath(err)}
	if located, ok := errors.AsType[lineError](err); ok {
		now.problem.Line, now.problem.Err = located.line, located.error
	}
	if before != nil && before.lastGood != nil {
		now.lastGood, now.problem.ID = before.lastGood, before.lastGood.ID
	}
	return now
}

func (s *source) load(doc document) (id string, err error) {
	skill, m, err := parse(doc.frontMatter, folderName(s.path))
	if err != nil {
		return skill.ID, err
	}
	skill.Path = s.path
	e := newEntry(skill)
	e.frontMatter, e.dependenciesLine, e.folder = doc.frontMatter, m.get("dependencies").line, s.folder()
	if doc.whole {
		e.lastBody.Store(new(doc.body))
	} else if skill.Trigger.Type != "" {
		_, _ = e.body() // Cache the body now, so that a triggered skill survives a broken edit even if it has not run yet.
	}
	s.lastGood = e
	return skill.ID, nil
}

// folder returns the folder with the skill's files. If SKILL.md links to another SKILL.md, that is the
// target's folder. A link to any other file does not expose that file's folder.
func (s *source) folder() string {
	if isSkillFile(filepath.Base(s.real)) {
		return filepath.Dir(s.real)
	}
	folder, _ := locate(filepath.Dir(s.path)) // If it has just gone, the skill has no files.
	return folder.real
}

func folderName(file string) string {
	if absolute, err := filepath.Abs(file); err == nil {
		file = absolute
	}
	return filepath.Base(filepath.Dir(file))
}

const (
	skillFile = "SKILL.md"
	// mtimeResolution is the coarsest step of a file system's clock, which is FAT's.
	mtimeResolution = 2 * time.Second
)

// stamp tells whether a file or a folder has changed since it was read.
type stamp struct {
	info fs.FileInfo
	// reliable is false if the file was read so soon after one change that a second could have the same time.
	reliable bool
}

func stampOf(info fs.FileInfo) stamp {
	return stamp{info: info, reliable: time.Since(info.ModTime()).Abs() > mtimeResolution}
}

func (s stamp) matches(info fs.FileInfo) bool {
	return s.info != nil && s.info.ModTime().Equal(info.ModTime()) && s.info.Size() == info.Size() &&
		s.info.Mode() == info.Mode() && os.SameFile(s.info, info)
}

// location is a path as the user knows it, and the same with its links resolved.
type location struct{ path, real string }

func (p location) join(name string) location {
	return location{path: filepath.Join(p.path, name), real: filepath.Join(p.real, name)}
}

func locate(path string) (location, error) {
	absolute, err := filepath.Abs(path)
	if err != nil {
		return location{}, err
	}
	resolved, err := filepath.EvalSymlinks(absolute)
	return location{path: path, real: resolved}, err
}

// listing is what discovery needs of a folder.
type listing struct {
	stamp
	real string
	// skill is zero if the folder has no SKILL.md, or if that is a link.
	skill   location
	folders []location
	links   []location
}

// walk is one search for SKILL.md files. It lists only the folders that have
// changed since the walk before.
type walk struct {
	before, listings map[string]*listing
	visited          map[string]bool
	links            []location

	// linked is the links, and the folders of the skills that were found by their file alone.
	linked   []string
	found    []location
	problems []Problem
}

// walkRoots follows links last, so that a skill with aliases is known by its own path.
func walkRoots(roots []string, before map[string]*listing) *walk {
	w := &walk{before: before, listings: make(map[string]*listing, len(before)), visited: make(map[string]bool, 2*len(before))}
	for _, path := range roots {
		root, err := locate(path)
		switch {
		case err != nil:
			w.report(path, err)
		case isFolder(root.real):
			w.enter(root)
		default:
			w.addFile(root)
		}
	}
	for len(w.links) > 0 {
		link := w.links[0]
		w.links = w.links[1:]
		w.follow(link)
	}
	return w
}

func (w *walk) follow(link location) {
	w.linked = append(w.linked, link.real)
	target, err := locate(link.path)
	switch {
	case err == nil && isFolder(target.real):
		if !protect.Within(target.real, link.real) { // A link upward could take in the whole disk.
			w.enter(target)
		}
	case !isSkillFile(filepath.Base(link.path)):
	case err != nil:
		w.add(link) // Reading it will say what is wrong.
	default:
		w.addFile(target)
	}
}

func (w *walk) add(file location) {
	if !w.visited[file.real] {
		w.visited[file.real] = true
		w.found = append(w.found, file)
	}
}

func (w *walk) addFile(file location) {
	w.add(file)
	if isSkillFile(filepath.Base(file.real)) {
		w.linked = append(w.linked, filepath.Dir(file.real))
	}
}

func (w *walk) enter(folder location) {
	if w.visited[folder.real] {
		return
	}
	w.visited[folder.real] = true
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

func list(folder location, before *listing) (*listing, error) {
	info, err := os.Stat(folder.real)
	if err != nil {
		return nil, err
	}
	if before != nil && before.reliable && before.real == folder.real && before.matches(info) {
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
		name := child.Name()
		switch {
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
