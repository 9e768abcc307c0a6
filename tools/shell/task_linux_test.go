package shell_test

import (
	"bufio"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools/shell"
)

func TestATaskIsReadAsItRunsAndAwaited(t *testing.T) {
	r := newRig(t, shell.Options{})
	id := r.begin("echo one; until [ -e go ]; do sleep 0.01; done; echo two; exit 4")
	r.awaitOutput(id, "The task is running. Next offset: 4, of 4 bytes.\none\n")
	assert.Equal(t, "The task is running. Next offset: 4, of 4 bytes.\n(no output)",
		r.ok("task_output", args{TaskID: id, Offset: 4, WaitMS: 20}))

	write(t, r.call.Workspace+"/go", "")
	assert.Equal(t, "The task has ended: exit code 4. Next offset: 8, of 8 bytes.\ntwo\n",
		r.ok("task_output", args{TaskID: id, Offset: 4, WaitMS: 60000}))
	assert.Equal(t, "The task has ended: exit code 4.", r.ok("task_stop", args{TaskID: id}))
}

func TestALongTaskKeepsItsEnds(t *testing.T) {
	r := newRig(t, shell.Options{})
	id := r.begin("seq 1000000")
	first := r.ok("task_output", args{TaskID: id, WaitMS: 60000})
	assert.Contains(t, first, "of 6888896 bytes.\n1\n2\n")
	assert.LessOrEqual(t, len(first), r.call.Spec.MaxToolOutput)
	assert.Contains(t, r.ok("task_output", args{TaskID: id, Offset: 1 << 20}), "bytes are left out here]")
	assert.Contains(t, r.ok("task_output", args{TaskID: id, Offset: -15}), "bytes.\n999999\n1000000\n")
}

func TestATaskBelongsToItsSession(t *testing.T) {
	r := newRig(t, shell.Options{})
	id := r.begin("sleep 600")
	_, err := r.use(t.Context(), "task_output", args{TaskID: "*"})
	assert.EqualError(t, err, "this session has no task \"*\". It has:\n"+id+": sleep 600")

	otherAgent, otherSession := *r, *r
	otherAgent.call.Agent, otherSession.call.Session = "other", "*"
	for _, other := range []rig{otherAgent, otherSession} {
		for _, name := range []string{"task_output", "task_stop"} {
			_, err := other.use(t.Context(), name, args{TaskID: id})
			assert.EqualError(t, err, `this session has no task "`+id+`"`)
		}
	}
	r.call.Run = "a later run"
	r.awaitOutput(id, "running")
}

func TestAnotherProcessStopsATask(t *testing.T) {
	keeltest.OnBoth(t, func(t *testing.T, nats keeltest.NATS) {
		opts := shell.Options{Replicas: nats.Replicas}
		owner, other := joinRig(t, nats.URL, opts), joinRig(t, nats.URL, opts)
		id := owner.begin(daemon + "sleep 600")
		pid := owner.daemonPID()
		assert.Equal(t, "The task has ended: it was stopped.", other.ok("task_stop", args{TaskID: id}))
		assert.True(t, gone(pid))
	})
}

func TestCloseEndsTasks(t *testing.T) {
	r := newRig(t, shell.Options{})
	id := r.begin("echo kept; " + daemon + "sleep 600")
	pid := r.daemonPID()
	r.shell.Close()
	assert.True(t, gone(pid))
	assert.Equal(t, "The task has ended: the runtime shut down. Next offset: 5, of 5 bytes.\nkept\n",
		joinRig(t, r.url, shell.Options{}).ok("task_output", args{TaskID: id}))
}

func TestKillingTheRuntimeEndsItsTasks(t *testing.T) {
	r := newRig(t, shell.Options{})
	runtime := exec.Command(must(os.Executable()), daemon+`echo "$TMPDIR"; sleep 600`)
	runtime.Dir, runtime.Env = r.call.Workspace, append(os.Environ(), "KEEL_TEST_RUNTIME="+r.url)
	runtime.Stderr, runtime.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	stdout := must(runtime.StdoutPipe())
	require.NoError(t, runtime.Start())
	id := taskID.FindString(must(bufio.NewReader(stdout).ReadString('\n')))
	r.awaitOutput(id, "/tmp\n")
	pid := r.daemonPID()

	require.NoError(t, runtime.Process.Kill())
	require.Error(t, runtime.Wait())
	assert.Eventually(t, func() bool { return gone(pid) }, patience, tick)
	status, temp, _ := strings.Cut(r.ok("task_output", args{TaskID: id, WaitMS: 600000}), "\n")
	assert.Contains(t, status, "The task has ended: the runtime that ran it died")
	assert.Contains(t, temp, "keel-shell-", "its output is kept")

	r.run("true")
	assert.NoDirExists(t, strings.TrimSpace(temp), "the next shell clears up after it")
}
