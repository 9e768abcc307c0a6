package shell_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/protect"
	"github.com/keel-agents/keel/tools/shell"
)

const (
	patience, tick = keeltest.Patience, 5 * time.Millisecond
	// daemon leaves its id in the file pid, from a session of its own.
	daemon = `(setsid sh -c 'echo $$ > pid; exec sleep 600' &); until [ -s pid ]; do sleep 0.01; done; `
)

var (
	taskID  = regexp.MustCompile(`task-\w+`)
	outcome = regexp.MustCompile(`(?s)(.*?)<exit (\d+)>\n`)
)

// TestMain is also a runtime for tests to kill, which starts one task, and a program for commands to run.
func TestMain(m *testing.M) {
	if way := os.Getenv("KEEL_TEST_WAY"); way != "" {
		fmt.Print(ways[way](os.Args[1]))
		return
	}
	refuse(os.Getenv("KEEL_TEST_REFUSE"))
	url := os.Getenv("KEEL_TEST_RUNTIME")
	if url == "" {
		os.Exit(m.Run())
	}
	r := must(join(url, shell.Options{}))
	r.call.Workspace = must(os.Getwd())
	fmt.Println(must(r.use(context.Background(), "exec_async", args{Command: os.Args[1]})))
	select {}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// rig is a shell, and the call that its tools are given.
type rig struct {
	t        testing.TB
	url      string
	nc       *nats.Conn
	shell    *shell.Shell
	registry *tools.Registry
	call     tools.Call
	policy   *atomic.Pointer[protect.Policy]
}

type args struct {
	Command string `json:"command,omitempty"`
	Timeout any    `json:"timeout,omitempty"`
	TaskID  string `json:"task_id,omitempty"`
	Offset  int    `json:"offset,omitempty"`
	WaitMS  int    `json:"wait_ms,omitempty"`
}

func newRig(t testing.TB, opts shell.Options) *rig {
	return joinRig(t, keeltest.Server(t).URL, opts)
}

// joinRig returns a shell on the server of another.
func joinRig(t testing.TB, url string, opts shell.Options) *rig {
	r, err := join(url, opts)
	require.NoError(t, err)
	r.t, r.call.Workspace = t, t.TempDir()
	t.Cleanup(func() { r.shell.Close(); r.nc.Close() })
	return r
}

func join(url string, opts shell.Options) (r *rig, err error) {
	r = &rig{url: url, registry: &tools.Registry{}, call: tools.Call{
		Ref:      events.Ref{Agent: "coder", Session: "a session.*", Run: "run"},
		Spec:     events.AgentSpec{MaxToolOutput: 16000},
		Approved: true, // For a machine without the whole sandbox.
	}}
	r.policy = new(atomic.Pointer[protect.Policy])
	r.policy.Store(&protect.Policy{})
	opts.Policy = func() protect.Policy { return *r.policy.Load() }
	if r.nc, err = nats.Connect(url); err != nil {
		return nil, err
	}
	if opts.Bus, err = bus.New(r.nc); err != nil {
		return nil, err
	}
	if r.shell, err = shell.New(context.Background(), opts); err != nil {
		return nil, err
	}
	for _, tool := range r.shell.Tools() {
		err = errors.Join(err, r.registry.Add(tool))
	}
	return r, err
}

func (r *rig) use(ctx context.Context, name string, a args) (string, error) {
	tool, _ := r.registry.Get(name)
	call := r.call
	call.Arguments = must(json.Marshal(a))
	result, err := tool.Call(ctx, call)
	return result.Output, err
}

func (r *rig) ok(name string, a args) string {
	r.t.Helper()
	out, err := r.use(r.t.Context(), name, a)
	require.NoError(r.t, err)
	return out
}

func (r *rig) try(command string) (string, error) {
	return r.use(r.t.Context(), "exec", args{Command: command})
}

func (r *rig) run(command string) string {
	r.t.Helper()
	return r.ok("exec", args{Command: command})
}

func (r *rig) refuses(command, why string) {
	r.t.Helper()
	_, err := r.try(command)
	require.ErrorContains(r.t, err, why, command)
}

// refusesEach is refuses for many commands. They run in subshells of one, since a sandbox is slow to start.
func (r *rig) refusesEach(why string, commands ...string) {
	r.t.Helper()
	var script strings.Builder
	for _, command := range commands {
		fmt.Fprintf(&script, "(%s) 2>&1; echo \"<exit $?>\"\n", command)
	}
	outcomes := outcome.FindAllStringSubmatch(r.run(script.String()), -1)
	require.Len(r.t, outcomes, len(commands))
	for i, command := range commands {
		require.NotEqual(r.t, "0", outcomes[i][2], command)
		require.Contains(r.t, outcomes[i][1], why, command)
	}
}

func (r *rig) begin(command string) string {
	r.t.Helper()
	return taskID.FindString(r.ok("exec_async", args{Command: command}))
}

func (r *rig) awaitOutput(id, want string) {
	r.t.Helper()
	require.Eventually(r.t, func() bool {
		out, _ := r.use(r.t.Context(), "task_output", args{TaskID: id})
		return strings.Contains(out, want)
	}, patience, tick)
}

// daemonPID waits for the process that the command daemon starts.
func (r *rig) daemonPID() (pid int) {
	r.t.Helper()
	require.Eventually(r.t, func() bool {
		written, _ := os.ReadFile(filepath.Join(r.call.Workspace, "pid"))
		pid, _ = strconv.Atoi(strings.TrimSpace(string(written)))
		return pid != 0
	}, patience, tick)
	return pid
}

func gone(pid int) bool { return syscall.Kill(pid, 0) != nil }

func write(t testing.TB, path, content string) string {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(content), 0o755))
	return path
}
