package skills_test

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/skills"
)

func TestDiscovery(t *testing.T) {
	outside := tree{"far/SKILL.md": skillMD("far", "", ""), "lone.md": "---\ndescription: Lone.\n---"}.write(t)
	dir := tree{
		"a/SKILL.md":                   skillMD("a", "", ""),
		"a/inner/Skill.md":             skillMD("inner", "", ""),
		"a/assets/copy/SKILL.md":       skillMD("a", "", ""),
		"templates/mail/SKILL.md":      skillMD("mail", "", ""),
		".hidden/b/SKILL.md":           skillMD("b", "", ""),
		".git/x/SKILL.md":              "",
		"node_modules/x/SKILL.md":      "",
		"mounted/..2026_01_1/SKILL.md": "---\ndescription: From a volume.\n---",
	}.write(t)
	link(t, dir, ".alias/a", "../a")
	link(t, dir, "a/loop", "..")
	link(t, dir, "a/up", "../..")
	link(t, dir, "dangling", "nowhere")
	link(t, dir, "far", filepath.Join(outside, "far"))
	link(t, dir, "lone/SKILL.md", filepath.Join(outside, "lone.md"))
	link(t, dir, "mounted/SKILL.md", "..2026_01_1/SKILL.md")

	ix := open(dir, filepath.Join(dir, "a"), filepath.Join(dir, "missing")).Snapshot()
	assert.Empty(t, ix.Problems())
	assert.Equal(t, []string{"a", "b", "far", "inner", "lone", "mail", "mounted"}, ix.IDs())
	a, _ := ix.Get("a")
	assert.Equal(t, filepath.Join(dir, "a", "SKILL.md"), a.Path)
}

func TestRefreshSeesEachChange(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "later")
	r := open(dir)
	for i := range 10 { // These have one size, and may have one time.
		id := fmt.Sprint("v", i)
		tree{"deep/a/SKILL.md": skillMD(id, "", "")}.writeTo(t, dir)
		r.Refresh()
		require.Equal(t, []string{id}, r.Snapshot().IDs())
	}
	before := r.Snapshot()
	r.Refresh()
	assert.Same(t, before, r.Snapshot())

	require.NoError(t, os.RemoveAll(filepath.Join(dir, "deep", "a")))
	r.Refresh()
	assert.Empty(t, r.Snapshot().IDs())
	assert.Equal(t, []string{"v9"}, before.IDs())
}

func TestRefreshSeesChangesToOldFiles(t *testing.T) {
	dir := tree{"a/SKILL.md": skillMD("a", "", "")}.write(t)
	age(t, dir)
	r := open(dir)
	tree{"a/SKILL.md": skillMD("b", "", ""), "a/c/SKILL.md": skillMD("c", "", "")}.writeTo(t, dir)
	r.Refresh()
	assert.Equal(t, []string{"b", "c"}, r.Snapshot().IDs())
}

func TestCallersThatShareAScanEachSeeTheirOwnWrite(t *testing.T) {
	dir := t.TempDir()
	r := open(dir)
	var callers sync.WaitGroup
	for i := range 32 {
		callers.Go(func() {
			id := fmt.Sprint("s", i)
			tree{id + "/SKILL.md": skillMD(id, "", "")}.writeTo(t, dir)
			r.Refresh()
			assert.Contains(t, r.Snapshot().IDs(), id)
		})
	}
	callers.Wait()
}

func TestTheLastGoodVersionOutlastsABrokenEdit(t *testing.T) {
	long := strings.Repeat("Good. ", 2000)
	for _, lastGood := range []string{skillMD("a", "", "Good."), skillMD("a", "trigger: {type: manual}", long)} {
		for _, broken := range []string{"---\nname: a\nBad.", "---\nname: renamed\n---\nBad."} {
			var log strings.Builder
			dir := tree{"a/SKILL.md": lastGood}.write(t)
			r := skills.NewRegistry(skills.RegistryOptions{Logger: slog.New(slog.NewTextHandler(&log, nil))})
			r.SetPaths([]string{dir})

			tree{"a/SKILL.md": broken}.writeTo(t, dir)
			r.Refresh()
			tree{"b/SKILL.md": skillMD("b", "", "")}.writeTo(t, dir)
			r.Refresh()
			s, err := r.Snapshot().Read("a")
			require.NoError(t, err)
			assert.Contains(t, s.Body, "Good.")
			assert.Equal(t, 1, strings.Count(log.String(), "last good version stays"))

			tree{"a/SKILL.md": skillMD("a", "", "Mended.")}.writeTo(t, dir)
			r.Refresh()
			s, _ = r.Snapshot().Read("a")
			assert.Equal(t, "Mended.", s.Body)
			assert.Empty(t, r.Snapshot().Problems())
		}
	}
}

func TestADuplicateDoesNotOustASkillInUse(t *testing.T) {
	dir := tree{"z/SKILL.md": skillMD("same", "", "")}.write(t)
	r := open(dir)
	tree{"copy/SKILL.md": skillMD("same", "", "")}.writeTo(t, dir)
	r.Refresh()
	s, _ := r.Snapshot().Get("same")
	assert.Equal(t, filepath.Join(dir, "z", "SKILL.md"), s.Path)

	atStart := open(dir).Snapshot()
	assert.Empty(t, atStart.IDs())
	require.Len(t, atStart.Problems(), 1)
	assert.ErrorContains(t, atStart.Problems()[0], s.Path)
	assert.ErrorContains(t, atStart.Problems()[0], filepath.Join("copy", "SKILL.md"))
}

func TestASkillFromGoShadowsAFile(t *testing.T) {
	r := open(tree{"a/SKILL.md": skillMD("a", "", "From disk.")}.write(t))
	body := func() string {
		r.Refresh()
		s, err := r.Snapshot().Read("a")
		require.NoError(t, err)
		return s.Body
	}
	require.NoError(t, r.Add(skills.Skill{ID: "a", Description: "A.", Body: "From Go."}))
	assert.Equal(t, "From Go.", body())
	r.Remove("a")
	assert.Equal(t, "From disk.", body())

	assert.ErrorContains(t, r.Add(skills.Skill{ID: "b"}), "description")
	assert.ErrorContains(t, r.Add(skills.Skill{Description: "B."}), "the id")
	assert.ErrorContains(t, r.Add(skills.Skill{ID: "b", Description: "B.", Trigger: skills.Trigger{Event: "a.b"}}), "no type")
}
