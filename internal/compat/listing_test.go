package compat

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var update = flag.Bool("update", false, "rewrite the listings, and write the golden events and the store that are missing")

func lines(s string) []string {
	return strings.FieldsFunc(s, func(c rune) bool { return c == '\n' || c == '\r' })
}

func without(all, some []string) []string {
	return slices.DeleteFunc(slices.Clone(all), func(line string) bool { return slices.Contains(some, line) })
}

// checkListing compares lines, in any order, with a file in testdata.
func checkListing(t *testing.T, name string, now []string) {
	t.Helper()
	slices.Sort(now)
	path := filepath.Join("testdata", name)
	if *update {
		require.NoError(t, os.WriteFile(path, []byte(strings.Join(slices.Compact(now), "\n")+"\n"), 0o600))
	}
	promised, err := os.ReadFile(path)
	require.NoError(t, err)
	if gone := without(lines(string(promised)), now); len(gone) > 0 {
		t.Errorf("%s: a removed or changed line breaks the promise in docs/compatibility.md. Put these back:\n%s", path, strings.Join(gone, "\n"))
	}
	if added := without(now, lines(string(promised))); len(added) > 0 {
		t.Errorf("%s lacks these. If they are to be kept for life, run go test ./internal/compat -update:\n%s", path, strings.Join(added, "\n"))
	}
}

// goTool runs the go command at the module's root.
func goTool(t *testing.T, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Dir, cmd.Stderr = filepath.Join("..", ".."), &stderr
	out, err := cmd.Output()
	require.NoError(t, err, stderr.String())
	return string(out)
}

// dependOn has go test run again when a folder changes. Its cache cannot see what a child process reads.
func dependOn(t *testing.T, dir string) {
	_, err := os.ReadDir(dir)
	require.NoError(t, err)
}
