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

var (
	update  = flag.Bool("update", false, "write the golden events and the store that are missing")
	release = flag.Bool("release", false, "add what today's docs show to the listings")
)

func lines(s string) []string {
	return strings.FieldsFunc(s, func(c rune) bool { return c == '\n' || c == '\r' })
}

func without(all, some []string) []string {
	return slices.DeleteFunc(slices.Clone(all), func(line string) bool { return slices.Contains(some, line) })
}

// checkListing fails if a line that a release has promised, in a file in testdata, is not among those that exist.
// With -release it first adds those that are documented. Nothing but an edit by hand takes a line away.
func checkListing(t *testing.T, name string, existing, documented []string) {
	t.Helper()
	path := filepath.Join("testdata", name)
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	promised := lines(string(content))
	if *release {
		promised = slices.Compact(slices.Sorted(slices.Values(append(promised, documented...))))
		require.NoError(t, os.WriteFile(path, []byte(strings.Join(promised, "\n")+"\n"), 0o600))
	}
	require.NotEmpty(t, promised)
	if gone := without(promised, existing); len(gone) > 0 {
		t.Errorf("Programs that follow a release's docs use these. Put them back; or, if users gain by the break, "+
			"give the upgrade step in CHANGELOG.md and take them out of %s:\n%s", path, strings.Join(gone, "\n"))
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
