package skills

import (
	"cmp"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/keel-agents/keel/internal/protect"
)

// RegistryOptions configures a [Registry].
type RegistryOptions struct {
	// Logger hears of each problem once. Nil discards them.
	Logger *slog.Logger
	// Walls returns what load_skill must not read. Without it, that is what a name alone tells.
	Policy func() protect.Policy
}

// Registry holds the skills on disk and those from Go. It is safe for concurrent use.
type Registry struct {
	log    *slog.Logger
	walls  func() protect.Policy
	index  atomic.Pointer[Index]
	places atomic.Pointer[[]string]
	// scans counts those that have begun.
	scans atomic.Uint64

	mu    sync.Mutex
	paths []string
	disk  scanner
	added map[string]*entry
	// changed is closed by the next change.
	changed chan struct{}
}

// NewRegistry returns a registry with no paths and no skills.
func NewRegistry(opts RegistryOptions) *Registry {
	r := &Registry{log: cmp.Or(opts.Logger, slog.New(slog.DiscardHandler)), added: map[string]*entry{}, changed: make(chan struct{})}
	if r.walls = opts.Policy; r.walls == nil {
		r.walls = func() protect.Policy { return protect.Policy{} }
	}
	r.index.Store(newIndex(nil, nil, r.walls))
	r.places.Store(new([]string))
	return r
}

// Snapshot returns the skills as last read. It is the same pointer until they change.
func (r *Registry) Snapshot() *Index { return r.index.Load() }

// SourcePaths returns the folders to search, and those that the last search reached by links. Whoever can
// write there can add or change a skill. The caller must not change the slice.
func (r *Registry) SourcePaths() []string { return *r.places.Load() }

// Changed returns a channel that is closed when the snapshot next changes.
func (r *Registry) Changed() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.changed
}

// SetPaths sets the folders to search, and searches them if they are new. One that
// does not exist is empty.
func (r *Registry) SetPaths(paths []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.Equal(paths, r.paths) {
		r.paths = slices.Clone(paths)
		r.scan()
	}
}

// Refresh returns once the registry reflects the disk as it was at or after the
// call. It reads only what has changed, and callers that wait together share a scan.
func (r *Registry) Refresh() {
	begun := r.scans.Load()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.scans.Load() == begun {
		r.scan()
	}
}

// Add registers a skill whose instructions are its Body, in place of any with its
// id. The caller must not change the skill's slices afterwards.
func (r *Registry) Add(s Skill) error {
	if _, err := checkSkill(s); err != nil {
		return Problem{ID: s.ID, Err: err}
	}
	s.Path, s.Tags = "", append([]string{}, s.Tags...)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.added[s.ID] = newEntry(s)
	r.publish()
	return nil
}

// Remove undoes [Registry.Add].
func (r *Registry) Remove(id string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.added[id] != nil {
		delete(r.added, id)
		r.publish()
	}
}

func (r *Registry) scan() {
	r.scans.Add(1)
	changed := r.disk.scan(r.paths)
	r.places.Store(new(slices.Concat(r.paths, r.disk.reached)))
	if changed {
		r.publish()
	}
}

func (r *Registry) publish() {
	before, problems := r.Snapshot(), slices.Clone(r.disk.unreadable)
	claims := map[string][]*entry{}
	for _, s := range r.disk.sources {
		if s.problem != nil {
			problems = append(problems, *s.problem)
		}
		if s.good != nil && r.added[s.good.ID] == nil {
			claims[s.good.ID] = append(claims[s.good.ID], s.good)
		}
	}
	entries := slices.Collect(maps.Values(r.added))
	for id, rivals := range claims {
		if len(rivals) > 1 {
			problems = append(problems, duplicate(rivals))
			// A copy of a skill's folder is a broken edit: the skill that was there stays.
			holder, _ := before.Get(id)
			rivals = slices.DeleteFunc(rivals, func(e *entry) bool { return e.Path != holder.Path })
		}
		entries = append(entries, rivals...)
	}
	now := newIndex(entries, problems, r.walls)
	r.index.Store(now)
	close(r.changed)
	r.changed = make(chan struct{})
	r.logNewProblems(before, now)
}

func duplicate(rivals []*entry) Problem {
	var paths []string
	for _, e := range rivals {
		paths = append(paths, e.Path)
	}
	slices.Sort(paths)
	id := rivals[0].ID
	return Problem{Path: paths[0], ID: id, Err: fmt.Errorf("duplicate id %q: it is also that of %s", id, strings.Join(paths[1:], " and "))}
}

func (r *Registry) logNewProblems(before, now *Index) {
	logged := map[string]bool{}
	for _, p := range before.problems {
		logged[p.Error()] = true
	}
	for _, p := range now.problems {
		if logged[p.Error()] {
			continue
		}
		if _, stays := now.Get(p.ID); stays {
			r.log.Warn("a skill has a problem; its last good version stays", "skill", p.ID, "error", p.Error())
		} else {
			r.log.Warn("a skill has a problem, and is left out", "skill", p.ID, "error", p.Error())
		}
	}
}

// WatchFolders returns those in which a new or saved file may change the skills, outermost
// first. For a path that does not exist, that is the nearest folder above it.
func (r *Registry) WatchFolders() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	var folders []string
	for _, path := range r.paths {
		for !isFolder(path) && path != filepath.Dir(path) {
			path = filepath.Dir(path)
		}
		if root, err := locate(path); err == nil {
			folders = append(folders, root.real)
		}
	}
	for _, l := range r.disk.listings {
		folders = append(folders, l.real)
	}
	for _, s := range r.disk.sources {
		folders = append(folders, filepath.Dir(s.real))
	}
	slices.SortFunc(folders, func(a, b string) int { return cmp.Or(cmp.Compare(len(a), len(b)), cmp.Compare(a, b)) })
	return slices.Compact(folders)
}

// CheckPath reads the skills under a folder, or in one file, as a runtime would at its
// start. To the problems that leave a skill out it adds those that would fail a run:
// a missing dependency, and a cycle.
func CheckPath(dir string) (found []Skill, problems []Problem) {
	if _, err := os.Stat(dir); err != nil {
		return nil, []Problem{{Path: dir, Err: withoutPath(err)}}
	}
	r := NewRegistry(RegistryOptions{})
	r.SetPaths([]string{dir})
	ix := r.Snapshot()
	problems = slices.Clone(ix.Problems())
	for _, e := range ix.entries {
		if _, err := ix.withDependencies(e.ID); err != nil {
			problems = append(problems, Problem{Path: e.Path, Line: e.dependenciesLine, ID: e.ID, Err: err})
		}
	}
	sortProblems(problems)
	return ix.Find(Query{}), problems
}
