package shell_test

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/shell"
)

func TestExec(t *testing.T) {
	r := newRig(t, shell.Options{})
	assert.Equal(t, r.call.Workspace+"\n", r.run("pwd"))
	assert.Equal(t, "1\n2\n3\n", r.run("echo 1; echo 2 > /dev/stderr; echo 3"))
	assert.Equal(t, "(no output)", r.run("cat"), "it has no input to wait for")
	assert.Equal(t, "a?b", r.run(`printf 'a\377b'`))

	_, err := r.try("echo oops; exit 3")
	assert.EqualError(t, err, "exit code 3\noops\n")
}

func TestAShellNeedsAPolicy(t *testing.T) {
	_, err := shell.New(t.Context(), shell.Options{Bus: &bus.Bus{}})
	assert.ErrorContains(t, err, "needs a policy")
}

func TestOnlyCommandsNeedApprovalAndTheHost(t *testing.T) {
	for _, tool := range newRig(t, shell.Options{}).shell.Tools() {
		spec := tool.Spec()
		runs := strings.HasPrefix(spec.Name, "exec")
		assert.Equal(t, []bool{runs, runs, !runs}, []bool{spec.Sensitive, spec.OnHost, spec.Idempotent}, spec.Name)
	}
}

func TestACommandThatCannotBegin(t *testing.T) {
	for _, name := range []string{"exec", "exec_async"} {
		r := newRig(t, shell.Options{})
		refused := func(command, why string) {
			_, err := r.use(t.Context(), name, args{Command: command})
			assert.ErrorIs(t, err, tools.ErrNotBegun)
			assert.ErrorContains(t, err, why)
		}
		refused(" ", "the command is empty")
		refused("echo \x00", "invalid argument")
		r.call.Workspace = ""
		refused("true", "set its `workspace`")
		r.shell.Close()
		refused("true", "shut down")
	}
}

func TestTheEnvironmentHasOnlyWhatConfigNames(t *testing.T) {
	t.Setenv("PROCESS_KEY", "secret-1")
	r := newRig(t, shell.Options{Env: map[string]string{"DOTENV_KEY": "secret-2", "GOFLAGS": "-v"}})
	for _, sandbox := range []bool{true, false} {
		r.call.Spec.Exec.Env, r.call.Spec.Exec.Sandbox = []string{"GOFLAGS", "UNSET"}, &sandbox
		env := r.run("env")
		assert.Contains(t, env, "GOFLAGS=-v\n")
		assert.NotContains(t, env, "secret-")
		assert.NotContains(t, env, "UNSET")
	}
}

func TestLongOutputKeepsItsEnds(t *testing.T) {
	r := newRig(t, shell.Options{})
	r.call.Spec.MaxToolOutput = 1001
	_, err := r.try(`echo first; yes 語語語 | head -n 100000; echo last; exit 1`)
	require.Error(t, err)
	assert.Regexp(t, `^exit code 1\nfirst\n[語\n]+\[cut: \d+ bytes are left out here\][語\n]+last\n$`, err.Error())
	assert.LessOrEqual(t, len(err.Error()), 1001)
	assert.True(t, utf8.ValidString(err.Error()))
}

func TestNothingOutlivesAnExec(t *testing.T) {
	t.Run("that ends", func(t *testing.T) {
		r := newRig(t, shell.Options{})
		r.run(daemon)
		assert.True(t, gone(r.daemonPID()))
	})
	t.Run("that times out", func(t *testing.T) {
		r := newRig(t, shell.Options{})
		r.call.Spec.Exec.Timeout = time.Second
		_, err := r.try(daemon + "echo so far; sleep 600")
		assert.ErrorIs(t, err, tools.ErrOutcomeUnknown)
		assert.ErrorContains(t, err, "it timed out after 1s. Its output so far:\nso far\n")
		assert.True(t, gone(r.daemonPID()))
	})
	for why, end := range map[string]func(*rig, context.CancelCauseFunc){
		"it was cancelled":      func(_ *rig, cancel context.CancelCauseFunc) { cancel(errors.New("it was cancelled")) },
		"the runtime shut down": func(r *rig, _ context.CancelCauseFunc) { r.shell.Close() },
	} {
		t.Run("when "+why, func(t *testing.T) {
			r := newRig(t, shell.Options{})
			ctx, cancel := context.WithCancelCause(t.Context())
			defer cancel(nil)
			failed := make(chan error)
			go func() {
				_, err := r.use(ctx, "exec", args{Command: daemon + "sleep 600"})
				failed <- err
			}()
			pid := r.daemonPID()
			end(r, cancel)
			err := <-failed
			assert.ErrorIs(t, err, tools.ErrOutcomeUnknown)
			assert.ErrorContains(t, err, why)
			assert.True(t, gone(pid))
		})
	}
}

func TestTheTempFolderLastsUntilClose(t *testing.T) {
	r := newRig(t, shell.Options{})
	temp := r.run(`mkdir "$TMPDIR/cache" && echo warm > "$TMPDIR/cache/f" && chmod 500 "$TMPDIR/cache" && printf %s "$TMPDIR"`)
	assert.Equal(t, "warm\n", r.run(`cat "$TMPDIR/cache/f"`))
	joinRig(t, r.url, shell.Options{}).run("true")
	assert.DirExists(t, temp, "another shell leaves it alone")

	r.shell.Close()
	assert.NoDirExists(t, temp)
}

func TestATempFolderThatVanishesIsMadeAgain(t *testing.T) {
	r := newRig(t, shell.Options{})
	require.NoError(t, os.RemoveAll(r.run(`printf %s "${TMPDIR%/*/tmp}"`)))
	r.run(`mktemp && rm -r "$TMPDIR"`)
	r.run("mktemp")
}

func TestALongCommand(t *testing.T) {
	r := newRig(t, shell.Options{})
	const surroundings = `echo "$0 $# [$(cat)]"; readlink /proc/self/fd/0`
	for _, sandbox := range []bool{true, false} {
		r.call.Spec.Exec.Sandbox = &sandbox
		want := r.run(surroundings)
		for _, lines := range []int{14_000, 400_000} {
			content := strings.Repeat("$a 'é' \\\n", lines)
			command := "cat > f <<'EOF'\n" + content + "EOF\n" + surroundings
			assert.Equal(t, want, r.run(command))
			assert.True(t, content == string(must(os.ReadFile(r.call.Workspace+"/f"))))
			r.refuses(command+"; exit 3", "exit code 3")
			r.awaitOutput(r.begin(command), "exit code 0")
		}
		assert.Equal(t, "0\n", r.run(`ls "$TMPDIR/.." | grep -c ^command- || true`))
	}
	r.refuses(": "+strings.Repeat("x", 4<<20), "the limit is 4 MiB")
}

func TestACallsOwnTimeout(t *testing.T) {
	r := newRig(t, shell.Options{})
	r.call.Spec.Exec.Timeout = 500 * time.Millisecond
	for timeout, want := range map[any]string{
		0.1: "after 100ms.", "0.2": "after 200ms.", "50ms": "after 50ms.", 0: "after 500ms.",
		1e30: "after 500ms, the most that", -1: "cannot be negative", "soon": "a number of seconds",
	} {
		_, err := r.use(t.Context(), "exec", args{Command: "sleep 600", Timeout: timeout})
		assert.ErrorContains(t, err, want)
	}
}
