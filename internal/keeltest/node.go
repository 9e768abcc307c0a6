package keeltest

import (
	"bytes"
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// Node returns a command that runs a script such as "testdata/client.mjs", which may import the files beside it and
// the packages of clients/package.json. It skips the test under -short, or if those are not installed.
// The process is killed when the test ends, or patience does.
func Node(t testing.TB, script string, args ...string) *exec.Cmd {
	modules := nodeModules(t)
	// Node looks for a script's packages only in the folders above it.
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS(filepath.Dir(script))))
	require.NoError(t, os.Symlink(modules, filepath.Join(dir, "node_modules")))
	return node(t, dir, filepath.Base(script), args)
}

// NodeProgram is [Node] for a program that one of the packages installs, such as "conformance".
func NodeProgram(t testing.TB, name string, args ...string) *exec.Cmd {
	program := filepath.Join(nodeModules(t), ".bin", name)
	return node(t, t.TempDir(), program, args)
}

// Output runs a command, and returns its standard output. If the command fails, so does the test, with all that it printed.
func Output(t testing.TB, cmd *exec.Cmd) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, "%s\n%s%s", cmd, out, &stderr)
	return string(out)
}

// NeedsNode skips the test as [Node] would, before it has set anything up.
func NeedsNode(t testing.TB) {
	if testing.Short() {
		t.Skip("it runs Node, and runs without -short")
	}
	if os.Getenv("KEEL_TEST_CLIENTS") == "" {
		t.Skip("needs KEEL_TEST_CLIENTS, the node_modules of internal/keeltest/clients/package.json; .ci/run installs it")
	}
}

func nodeModules(t testing.TB) string {
	NeedsNode(t)
	return os.Getenv("KEEL_TEST_CLIENTS")
}

func node(t testing.TB, dir, script string, args []string) *exec.Cmd {
	cmd := exec.CommandContext(Context(t), cmp.Or(os.Getenv("KEEL_TEST_NODE"), "node"), append([]string{script}, args...)...)
	cmd.Dir = dir
	return cmd
}
