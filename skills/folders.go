package skills

import (
	"cmp"
	"path/filepath"
	"slices"
)

// Folders returns those in which a new or saved file may change the skills, outermost
// first. For a path that does not exist, that is the nearest folder above it.
func (r *Registry) Folders() []string {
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
