// Package keeltest has the real parts that Keel's tests share. Begin with [Server] for NATS, [NewModel]
// for a model server, and [Collect], which reads a run and checks what every log must be.
// [Eventually] and [Receive] wait for a condition, so that no test sleeps.
package keeltest

import (
	"context"
	"flag"
	"fmt"
	"iter"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Patience is how long a test waits for something that should happen at once.
const Patience = slowdown * time.Minute

// Context ends with the test, or when patience does.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	t.Cleanup(cancel)
	return ctx
}

// Frozen is a context that stops the first call which asks for its deadline, as every request to NATS does.
type Frozen struct {
	context.Context
	// Began is closed once a call has stopped. Closing Thaw lets it go on.
	Began, Thaw chan struct{}
	asked       atomic.Bool
}

// Freeze returns a [Frozen] context that is otherwise ctx.
func Freeze(ctx context.Context) *Frozen {
	return &Frozen{Context: ctx, Began: make(chan struct{}), Thaw: make(chan struct{})}
}

// Deadline implements [context.Context].
func (f *Frozen) Deadline() (time.Time, bool) {
	if !f.asked.Swap(true) {
		close(f.Began)
		<-f.Thaw
	}
	return f.Context.Deadline()
}

// Heavy marks a test of large volumes. -short skips it, as under the race detector, which is too slow for it.
func Heavy(t testing.TB) {
	if testing.Short() {
		t.Skip("it moves large volumes, and runs without -short")
	}
}

// Eventually waits for a condition.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for !condition() {
		require.True(t, time.Now().Before(deadline), "still waiting for %s", what)
		time.Sleep(10 * time.Millisecond)
	}
}

// Receive waits for a value.
func Receive[T any](t testing.TB, what string, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(Patience):
		require.FailNow(t, "still waiting for "+what)
	}
	return value
}

// Items returns what a list yields, up to its first error.
func Items[T any](list iter.Seq2[T, error]) (items []T, _ error) {
	for item, err := range list {
		if err != nil {
			return items, err
		}
		items = append(items, item)
	}
	return items, nil
}

// StoreDir is [testing.TB.TempDir] for a store, in [MemoryRoot]. A new store creates and flushes hundreds
// of files, which on a disk is half of a short test's CPU time. A benchmark gets a folder on the disk.
func StoreDir(t testing.TB) string {
	if _, measuring := t.(*testing.B); measuring {
		return t.TempDir()
	}
	dir, err := os.MkdirTemp(MemoryRoot(), "keel-test")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
	return dir
}

// Main is the body of a TestMain, and returns the exit code. It runs the tests with no key in their
// environment, after it has built any main packages into a folder that it puts first on PATH.
//
// Most tests spend their time waiting for a timer or a process, so unless -parallel
// says otherwise, twice as many run at once as there are cores.
func Main(m *testing.M, programs ...string) int {
	ForgetKeys()
	_ = flag.Set("test.parallel", strconv.Itoa(2*runtime.GOMAXPROCS(0))) // The command line is parsed later, and wins.
	if len(programs) == 0 {
		return m.Run()
	}
	bin, err := os.MkdirTemp("", "keel-bin")
	if err != nil {
		fmt.Println(err)
		return 1
	}
	defer os.RemoveAll(bin)
	if err := Build(append([]string{"-o", bin}, programs...)...); err != nil {
		fmt.Println(err)
		return 1
	}
	_ = os.Setenv("PATH", bin+string(os.PathListSeparator)+os.Getenv("PATH"))
	return m.Run()
}

// Build runs go build. It leaves out debug information, which takes most of a link's time.
func Build(args ...string) error {
	out, err := exec.Command("go", append([]string{"build", "-ldflags=-s -w"}, args...)...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("go build: %w\n%s", err, out)
	}
	return nil
}

// ForgetKeys clears the variables by which a test could reach a hosted model, a collector, or another Keel.
func ForgetKeys() {
	for _, pair := range os.Environ() {
		name, _, _ := strings.Cut(pair, "=")
		setting := strings.HasPrefix(name, "KEEL_") && !strings.HasPrefix(name, "KEEL_TEST_") && name != "KEEL_CORPUS"
		if setting || strings.HasSuffix(name, "_API_KEY") || strings.HasPrefix(name, "NATS_") || strings.HasPrefix(name, "OTEL_") {
			_ = os.Unsetenv(name)
		}
	}
}
