package skills

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
)

// source is what is known of one SKILL.md.
type source struct {
	stamp
	place
	front string
	// good is the last version that had no problem, if there was one.
	good    *entry
	problem *Problem
}

// scanner reads skills from disk, and remembers enough to read only what changes.
type scanner struct {
	listings map[string]*listing
	sources  map[string]*source
	reached  []string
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
		sources[now.path], changed = now, changed || now != s.sources[now.path]
	}
	s.listings, s.sources, s.reached, s.unreadable = w.listings, sources, w.reached, w.problems
	return changed
}

// readAll shares a large collection among the processors.
func (s *scanner) readAll(files []place) []*source {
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

// read returns before itself if the file is as it was.
func read(file place, before *source) *source {
	now := &source{place: file}
	info, err := os.Stat(file.real)
	same := before != nil && before.place == file && (err != nil && before.info == nil || err == nil && before.matches(info))
	if same && before.settled {
		return before
	}
	var doc document
	if err == nil {
		now.stamp = stampOf(info)
		if doc, err = readFront(file.real); err == nil && info.Size() > maxFileBytes {
			doc, err = document{}, errTooLarge
		}
	}
	if _, unreadable := errors.AsType[*os.PathError](err); unreadable {
		now.settled = false // That may pass without a change to the file.
	}
	if same && doc.front == before.front && (err == nil || before.problem != nil) {
		before.stamp = now.stamp
		return before
	}

	now.front = doc.front
	id := cmp.Or(guessID(doc.front), folderName(file.path))
	if err == nil {
		if id, err = now.load(doc); err == nil {
			return now
		}
	}
	now.problem = &Problem{Path: file.path, ID: id, Err: withoutPath(err)}
	if located, ok := errors.AsType[lineError](err); ok {
		now.problem.Line, now.problem.Err = located.line, located.error
	}
	if before != nil && before.good != nil {
		now.good, now.problem.ID = before.good, before.good.ID
	}
	return now
}

func (s *source) load(doc document) (id string, err error) {
	skill, m, err := parse(doc.front, folderName(s.path))
	if err != nil {
		return skill.ID, err
	}
	skill.Path = s.path
	e := newEntry(skill)
	e.front, e.dependenciesLine, e.folder = doc.front, m.get("dependencies").line, s.folder()
	if doc.whole {
		e.lastBody.Store(new(doc.body))
	} else if skill.Trigger.Type != "" {
		_, _ = e.body() // A skill that wakes unattended must outlast a broken edit, used before or not.
	}
	s.good = e
	return skill.ID, nil
}

// folder is that of the skill for which a link is an alias. A link to some other
// file brings nothing of that file's folder with it.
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
