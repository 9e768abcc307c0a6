package skills_test

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/skills"
)

// age makes files look as if they were not written a moment ago.
func age(t testing.TB, dir string) {
	then := time.Now().Add(-time.Hour)
	require.NoError(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error { return os.Chtimes(path, then, then) }))
}

// collection writes skills of 8 kB, of which one in ten has an intent.
func collection(b *testing.B, n int) string {
	files, body := tree{}, strings.Repeat("A step that the model should take with care.\n", 180)
	for i := range n {
		more := "tags: [billing, support]\nlicense: MIT\nmetadata:\n  owner: someone\n  version: '1.0'"
		if i%10 == 0 {
			more += fmt.Sprintf("\ntrigger: {type: intent_match, patterns: [refund order %d, take care of %[1]d]}", i)
		}
		files[fmt.Sprintf("group%d/skill%d/SKILL.md", i%70, i)] = skillMD(fmt.Sprint("skill-", i), more, body)
	}
	dir := files.write(b)
	age(b, dir)
	return dir
}

func BenchmarkSkills(b *testing.B) {
	prompt := strings.Repeat("Please take care of the Refund, s'il vous plaît. ", 11000)[:512<<10]
	for _, n := range []int{10, 7000} {
		dir := collection(b, n)
		r := open(dir)
		ix := r.Snapshot()
		require.Len(b, ix.IDs(), n)
		measure := func(name string, do func()) {
			b.Run(fmt.Sprint(name, "/", n), func(b *testing.B) {
				for b.Loop() {
					do()
				}
			})
		}
		measure("index", func() { open(dir) })
		measure("refresh", r.Refresh)
		measure("narrow", func() { ix.Filter(except("skill-1")).Summary() })
		measure("match", func() { ix.Match(prompt) })
		measure("search", func() { ix.Find(skills.Query{Text: "billing refund order"}) })
	}
}
