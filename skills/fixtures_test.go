package skills_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/skills"
)

// tree is the contents of files, by their paths.
type tree map[string]string

func (files tree) writeTo(t testing.TB, dir string) string {
	for name, content := range files {
		path := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	}
	return dir
}

func (files tree) write(t testing.TB) string { return files.writeTo(t, t.TempDir()) }

// skillMD has more front matter from line 4.
func skillMD(name, more, body string) string {
	return "---\nname: " + name + "\ndescription: About " + name + ".\n" + more + "\n---\n" + body
}

func link(t testing.TB, dir, name, target string) {
	path := filepath.Join(dir, name)
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	if err := os.Symlink(filepath.FromSlash(target), path); err != nil {
		t.Skip("cannot make links here:", err)
	}
}

func open(paths ...string) *skills.Registry {
	r := skills.NewRegistry(skills.RegistryOptions{})
	r.SetPaths(paths)
	return r
}

func indexOf(t testing.TB, all ...skills.Skill) *skills.Index {
	r := open()
	for _, s := range all {
		if s.Description == "" {
			s.Description = "Something."
		}
		require.NoError(t, r.Add(s))
	}
	return r.Snapshot()
}

func intent(id string, patterns ...string) skills.Skill {
	return skills.Skill{ID: id, Trigger: skills.Trigger{Type: skills.TriggerIntent, Patterns: patterns}}
}

func except(denied string) func(string) bool { return func(id string) bool { return id != denied } }

func idsOf(found []skills.Skill) (ids []string) {
	for _, s := range found {
		ids = append(ids, s.ID)
	}
	return ids
}
