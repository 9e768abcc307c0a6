package skills_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/skills"
)

func TestCorpus(t *testing.T) {
	corpus := os.Getenv("KEEL_CORPUS")
	if corpus == "" {
		t.Skip("set KEEL_CORPUS to the folder that holds the cases under skills/")
	}
	cases, err := filepath.Glob(filepath.Join(corpus, "skills", "*", "expect.json"))
	require.NoError(t, err)
	require.NotEmpty(t, cases)
	type summary struct {
		ID, Description string
		Tags            []string
	}
	for _, path := range cases {
		t.Run(filepath.Base(filepath.Dir(path)), func(t *testing.T) {
			var want struct {
				Skills []summary
				Error  []string
				Links  map[string]string
			}
			data, err := os.ReadFile(path)
			require.NoError(t, err)
			require.NoError(t, json.Unmarshal(data, &want))
			dir := t.TempDir()
			require.NoError(t, os.CopyFS(dir, os.DirFS(filepath.Dir(path))))
			for name, target := range want.Links {
				link(t, dir, name, target)
			}

			found, problems := skills.CheckPath(dir)
			for _, part := range want.Error {
				assert.Contains(t, filepath.ToSlash(fmt.Sprint(problems)), part)
			}
			if want.Error == nil {
				var got []summary
				for _, s := range found {
					got = append(got, summary{s.ID, s.Description, s.Tags})
				}
				assert.Empty(t, problems)
				assert.ElementsMatch(t, want.Skills, got)
			}
		})
	}
}
