package skills

import (
	"os"
	"slices"
)

// Check reads the skills under a folder, or in one file, as a runtime would at its
// start. To the problems that leave a skill out it adds those that would fail a run:
// a missing dependency, and a cycle.
func Check(dir string) (found []Skill, problems []Problem) {
	if _, err := os.Stat(dir); err != nil {
		return nil, []Problem{{Path: dir, Err: withoutPath(err)}}
	}
	r := NewRegistry(Options{})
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
