package embedded_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus/embedded"
)

func TestAStoreIgnoresItselfInGit(t *testing.T) {
	if _, err := exec.LookPath("git"); err != nil {
		t.Skip("git is not installed")
	}
	for name, c := range map[string]struct {
		before []string
		// shown is a file that git must still list, or "" if it must list none.
		shown string
	}{
		"new":                {},
		"with a token":       {before: []string{"token", "token123456"}},
		"of an older Keel":   {before: []string{"lock", "keel-format"}},
		"after a crash":      {before: []string{".gitignore"}},
		"among user's files": {before: []string{"notes.md"}, shown: "store/notes.md"},
	} {
		t.Run(name, func(t *testing.T) {
			repo := t.TempDir()
			dir := filepath.Join(repo, "store")
			require.NoError(t, exec.Command("git", "init", "-q", repo).Run())
			for _, file := range c.before {
				require.NoError(t, os.MkdirAll(dir, 0o755))
				require.NoError(t, os.WriteFile(filepath.Join(dir, file), nil, 0o600))
			}
			s, err := embedded.Start(embedded.Options{Dir: dir})
			require.NoError(t, err)
			require.NoError(t, s.Close())

			status, err := exec.Command("git", "-C", repo, "status", "--porcelain", "--untracked-files=all").Output()
			require.NoError(t, err)
			if c.shown == "" {
				assert.Empty(t, string(status))
			} else {
				assert.Contains(t, string(status), c.shown)
			}
		})
	}
}
