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

	"github.com/keel-agents/keel/tools/protect"
)

// RegistryOptions configures a [Registry].
type RegistryOptions struct {
	// Logger gets a warning for each new problem. It is silent by default.
	Logger *slog.Logger
	// Policy returns what load_skill must not read. By default that is what is recognised by name alone, such
	// as .env files.
	Policy func() protect.Policy
}

// Registry holds the skills found on disk and those added from Go. It is safe for concurrent use.
//
// It does not watch the disk: [Registry.Refresh] picks up changes. If an edit breaks a skill, its last good
// version stays, and the mistake is among [Index.Problems].
type Registry struct {
	log         *slog.Logger
	policy      func() protect.Policy
	index       atomic.Pointer[Index]
	sourcePaths atomic.Pointer[[]string]
	// scans counts the scans that have begun.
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
	r.policy = opts.Policy
	if r.policy == nil {
		r.policy = func() protect.Policy { return protect.Policy{} }
	}
	r.index.Store(newIndex(nil, nil, r.policy))
	r.sourcePaths.Store(new([]string))
	return r
}

// Snapshot returns the skills as last read. It is the same pointer until they change.
func (r *Registry) Snapshot() *Index { return r.index.Load() }

// SourcePaths returns the search paths, and the paths that the last scan reached through links. Whoever can
// write there can add or change a skill, so they must be protected from agents. The caller must not change
// the slice.
func (r *Registry) SourcePaths() []string { return *r.sourcePaths.Load() }

// Changed returns a channel that is closed when the snapshot next changes.
func (r *Registry) Changed() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.changed
}

// SetPaths sets the folders to search, and scans them if they differ from before. A folder that does not
// exist counts as empty.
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

// Add registers a skill whose instructions are its Body, and replaces any other with its id, including one on
// disk. It returns a [Problem] if the id, description, output schema or trigger is invalid. The caller must
// not change the skill's slices afterwards.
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

// Remove undoes [Registry.Add]. It does nothing for an id that was not added.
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
	r.sourcePaths.Store(new(slices.Concat(r.paths, r.disk.linked)))
	if changed {
		r.publish()
	}
}

// publish builds a new index from the last scan and the added skills. The caller holds the lock.
func (r *Registry) publish() {
	before, problems := r.Snapshot(), slices.Clone(r.disk.unreadable)
	claims := map[string][]*entry{}
	for _, s := range r.disk.sources {
		if s.problem != nil {
			problems = append(problems, *s.problem)
		}
		if s.lastGood != nil && r.added[s.lastGood.ID] == nil {
			claims[s.lastGood.ID] = append(claims[s.lastGood.ID], s.lastGood)
		}
	}
	entries := slices.Collect(maps.Values(r.added))
	for id, candidates := range claims {
		if len(candidates) > 1 {
			problems = append(problems, duplicate(candidates))
			// A duplicate, such as a copy of a skill's folder, counts as a broken edit: the earlier skill stays.
			holder, _ := before.Get(id)
			candidates = slices.DeleteFunc(candidates, func(e *entry) bool { return e.Path != holder.Path })
		}
		entries = append(entries, candidates...)
	}
	now := newIndex(entries, problems, r.policy)
	r.index.Store(now)
	close(r.changed)
	r.changed = make(chan struct{})
	r.logNewProblems(before, now)
}

func duplicate(candidates []*entry) Problem {
	var paths []string
	for _, e := range candidates {
		paths = append(paths, e.Path)
	}
	slices.Sort(paths)
	id := candidates[0].ID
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
		if _, kept := now.Get(p.ID); kept {
			r.log.Warn("a skill has a problem; its last good version stays", "skill", p.ID, "error", p.Error())
		} else {
			r.log.Warn("a skill has a problem, and is left out", "skill", p.ID, "error", p.Error())
		}
	}
}

// WatchFolders returns the folders in which a new or saved file may change the skills, outermost first. For a
// search path that does not exist, that is the nearest folder above it.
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

// CheckPath reads the skills under a folder, or in one file, as a runtime would at its start. Besides the
// problems that leave a skill out, it reports those that would fail a run: a missing dependency, and a cycle.
func CheckPath(dir string) (found []Skill, problems []Problem) {
	if _, err := os.Stat(dir); err != nil {
		return nil, []Problem{{Path: dir, Err: withoutPath(err)}}
	}
	r := NewRegistry(RegistryOptions{})
	r.SetPaths([]string{dir})
	ix := r.Snapshot()
	return ix.Find(Query{}), ix.Check()
}
