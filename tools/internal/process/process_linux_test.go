package process_test

import (
	"bufio"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/tools/internal/process"
)

// family prints four ids, each once its process is set up: a child, one that
// ignores SIGTERM, a daemon, and a daemon that ignores SIGTERM too.
const family = `
sleep 600 & echo $!
sh -c 'trap "" TERM; echo $$; exec sleep 600' &
(setsid sh -c 'echo $$; exec sleep 600 >/dev/null' &)
(setsid sh -c 'trap "" TERM; sleep 600 & echo $!; wait' &)
`

func shell(script string) process.Command {
	return process.Command{Args: []string{"sh", "-c", script}, Env: process.CleanEnv(nil), Grace: 50 * time.Millisecond}
}

func TestMain(m *testing.M) {
	if os.Getenv("KEEL_TEST_PARENT") == "" {
		os.Exit(m.Run())
	}
	cmd := shell(family + "wait")
	cmd.Stdout = os.Stdout
	tree, err := process.Start(cmd)
	if err != nil {
		panic(err)
	}
	tree.Wait()
}

func pipe(t *testing.T) (r, w *os.File) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	t.Cleanup(func() { r.Close(); w.Close() })
	return r, w
}

func readFamily(t *testing.T, r *os.File) []int {
	require.NoError(t, r.SetReadDeadline(time.Now().Add(20*time.Second)))
	lines := bufio.NewScanner(r)
	var pids []int
	for len(pids) < 4 {
		require.True(t, lines.Scan(), lines.Err())
		pid, err := strconv.Atoi(lines.Text())
		require.NoError(t, err)
		pids = append(pids, pid)
	}
	require.Equal(t, pids, living(pids))
	return pids
}

func living(pids []int) (alive []int) {
	for _, pid := range pids {
		if syscall.Kill(pid, 0) == nil {
			alive = append(alive, pid)
		}
	}
	return alive
}

func TestTheWholeTreeEnds(t *testing.T) {
	for name, end := range map[string]func(*process.Tree, *os.File){
		"on Stop":               func(tree *process.Tree, _ *os.File) { tree.Stop() },
		"when the command does": func(_ *process.Tree, stdin *os.File) { stdin.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			cmd := shell(family + "cat")
			theirStdin, stdin := pipe(t)
			stdout, theirStdout := pipe(t)
			cmd.Stdin, cmd.Stdout = theirStdin, theirStdout
			tree, err := process.Start(cmd)
			require.NoError(t, err)
			defer tree.Stop()
			pids := readFamily(t, stdout)

			end(tree, stdin)
			tree.Wait()
			assert.Empty(t, living(pids))
		})
	}
}

func TestTheWholeTreeEndsWhenItsParentsGroupIsKilled(t *testing.T) {
	stdout, theirStdout := pipe(t)
	parent := exec.Command(os.Args[0])
	parent.Env, parent.Stdout = append(os.Environ(), "KEEL_TEST_PARENT=1"), theirStdout
	parent.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	require.NoError(t, parent.Start())
	pids := readFamily(t, stdout)

	require.NoError(t, syscall.Kill(-parent.Process.Pid, syscall.SIGKILL))
	require.Error(t, parent.Wait())
	assert.Eventually(t, func() bool { return living(pids) == nil }, 10*time.Second, 5*time.Millisecond)
}

func TestStopLetsACommandTidyUp(t *testing.T) {
	cmd := shell(`trap 'exit 7' TERM; echo ready; while :; do sleep 0.01; done`)
	stdout, theirStdout := pipe(t)
	cmd.Stdout, cmd.Grace = theirStdout, time.Minute
	tree, err := process.Start(cmd)
	require.NoError(t, err)
	require.True(t, bufio.NewScanner(stdout).Scan())
	tree.Stop()
	assert.Equal(t, process.Exit{Code: 7}, tree.Wait())
}

func TestExit(t *testing.T) {
	for script, want := range map[string]string{
		"true": "exit code 0", "exit 3": "exit code 3", "kill -9 $$": "signal: killed", "kill 0": "signal: terminated",
	} {
		tree, err := process.Start(shell(script))
		require.NoError(t, err)
		assert.Equal(t, want, tree.Wait().String(), script)
	}
}

func TestACommandInheritsNothing(t *testing.T) {
	t.Setenv("SOME_KEY", "hunter2")
	leaky, err := syscall.Open(os.DevNull, syscall.O_RDONLY, 0)
	require.NoError(t, err)
	defer syscall.Close(leaky)
	var out strings.Builder
	cmd := shell(`env; (ls /proc/$$/fd); :`)
	cmd.Args[0], cmd.Env, cmd.Stdout = "/bin/sh", nil, &out
	tree, err := process.Start(cmd)
	require.NoError(t, err)
	tree.Wait()
	assert.NotContains(t, out.String(), "hunter2")
	assert.True(t, strings.HasSuffix(out.String(), "\n0\n1\n2\n"), out.String())
}

func TestStartSaysWhyItCannot(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "garbage"), []byte{0}, 0o755))
	for want, cmd := range map[string]process.Command{
		"executable file not found": {Args: []string{"sh"}, Env: process.Env{"PATH": dir}},
		"give its arguments apart":  {Args: []string{"sh -c true"}},
		"exec format error":         {Args: []string{"./garbage"}, Dir: dir},
		"the folder to run in":      {Args: []string{"/bin/sh"}, Dir: filepath.Join(dir, "missing")},
	} {
		_, err := process.Start(cmd)
		assert.ErrorContains(t, err, want)
	}
}
