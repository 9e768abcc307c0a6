package walls

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
)

// skillPlaces is where skills are, or would be found.
type skillPlaces struct {
	places
	// shared are the searched folders that hold the workspace, and so cannot be closed whole.
	// With one, every SKILL.md is protected, wherever it is, since a link can bring it in.
	shared []string
	// linked returns the skills' files that have a second name, which may be anywhere.
	linked func() []fs.FileInfo
}

func findSkills(paths []string, workspace string) *skillPlaces {
	s := &skillPlaces{places: places{names: map[string]bool{}, passed: map[string]bool{}}}
	var closed []string
	for _, path := range paths {
		switch target := resolved(path); {
		case Within(target, workspace):
			s.shared = append(s.shared, s.pass(path))
		case s.isSharedLink(path):
		default:
			s.add(path)
			closed = append(closed, target)
		}
	}
	s.linked = sync.OnceValue(func() []fs.FileInfo { return linkedFiles(closed) })
	return s
}

// isSharedLink tells the workspace's own links, such as those of a build, from those of a skills folder.
func (s *skillPlaces) isSharedLink(path string) bool {
	_, err := os.Readlink(path)
	return err == nil && fold(filepath.Base(path)) != skillFile && s.isBelowShared(ownPlace(path))
}

func (s *skillPlaces) isBelowShared(path string) bool {
	return slices.ContainsFunc(s.shared, func(folder string) bool { return folder != path && Within(folder, path) })
}

func (s *skillPlaces) cover(path string) bool {
	if len(s.shared) > 0 && fold(filepath.Base(path)) == skillFile {
		return true
	}
	for place := range upFrom(path) {
		info, _ := os.Lstat(place) // One that is missing is judged by its name.
		switch {
		case s.has(place, info):
			return true
		case s.isBelowShared(place) && holdsSkillFile(place):
			return true
		case fold(filepath.Base(place)) == usualSkills && isProject(filepath.Dir(place)):
			return true
		case hasOtherNames(info) && slices.ContainsFunc(s.linked(), func(file fs.FileInfo) bool { return os.SameFile(file, info) }):
			return true
		}
	}
	return false
}

func holdsSkillFile(folder string) bool {
	return slices.ContainsFunc([]string{"SKILL.md", "skill.md", "Skill.md"}, func(name string) bool { return exists(filepath.Join(folder, name)) })
}

// linkedFiles lists from a goroutine of its own, since its caller's thread may be in a sandbox that lacks the folders.
func linkedFiles(folders []string) (files []fs.FileInfo) {
	var listing sync.WaitGroup
	listing.Go(func() {
		for _, folder := range folders {
			_ = filepath.WalkDir(folder, func(path string, _ fs.DirEntry, _ error) error {
				if info, _ := os.Lstat(path); hasOtherNames(info) {
					files = append(files, info)
				}
				return nil // What cannot be listed is no skill.
			})
		}
	})
	listing.Wait()
	return files
}
