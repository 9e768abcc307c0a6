package probe_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bench/internal/probe"
)

func fileUnder(t *testing.T, parent string) string {
	dir, err := os.MkdirTemp(parent, "probe")
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return filepath.Join(dir, "file")
}

func TestFlushesOfDescendantsAreCountedAndHeld(t *testing.T) {
	const delay = 20 * time.Millisecond
	cmd := exec.Command("sh", "-ec", `for how in conv=fsync conv=fdatasync oflag=sync conv=notrunc; do echo x | dd of="$0" $how; echo x | dd of="$1" $how; done`,
		fileUnder(t, "/var/tmp"), fileUnder(t, "/dev/shm"))
	began := time.Now()
	flushes, err := probe.StartCounting(cmd, delay)
	require.NoError(t, err)
	require.NoError(t, cmd.Wait())

	count, held := flushes.Total()
	assert.Equal(t, 3, count, "those in memory do not count")
	assert.GreaterOrEqual(t, held, 3*delay)
	assert.GreaterOrEqual(t, time.Since(began), held)
}

func TestATreeIncludesItsChildren(t *testing.T) {
	// Only the inner shell holds memory and uses the processor.
	cmd := exec.Command("sh", "-c", `sh -c 'x=$(head -c 30000000 /dev/zero | tr "\0" x); echo; read -r _'; true`)
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	_, err = out.Read(make([]byte, 1))
	require.NoError(t, err)

	tree := probe.Tree(cmd.Process.Pid)
	assert.Greater(t, tree.Memory(), 30_000_000)
	assert.Positive(t, tree.CPU())
	require.NoError(t, in.Close())
	require.NoError(t, cmd.Wait())
}

// BenchmarkCost is what being counted adds to a flush that has nothing to write, and to other system calls.
func BenchmarkCost(b *testing.B) {
	commands := map[string]func(n int) *exec.Cmd{
		"flush": func(n int) *exec.Cmd { return exec.Command("sync", slices.Repeat([]string{"."}, n)...) },
		"read and write": func(n int) *exec.Cmd {
			return exec.Command("dd", "if=/dev/zero", "of=/dev/null", "bs=1", "count="+strconv.Itoa(n))
		},
	}
	for name, command := range commands {
		b.Run(name, func(b *testing.B) { require.NoError(b, command(b.N).Run()) })
		b.Run(name+", counted", func(b *testing.B) {
			cmd := command(b.N)
			_, err := probe.StartCounting(cmd, 0)
			require.NoError(b, err)
			require.NoError(b, cmd.Wait())
		})
	}
}
