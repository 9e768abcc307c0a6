package shell_test

import (
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/internal/process"
	"github.com/keel-agents/keel/tools/shell"
)

// refusals are what a container may refuse: a system call, if its first argument has one of some bits, or else always.
var refusals = map[string]struct{ call, bits uint32 }{
	"namespaces":  {unix.SYS_CLONE, unix.CLONE_NEWNS},
	"landlock":    {call: unix.SYS_LANDLOCK_CREATE_RULESET},
	"memory":      {call: unix.SYS_PROCESS_VM_READV},
	"descriptors": {call: unix.SYS_PIDFD_GETFD},
}

// refuse binds this process, and all that it starts.
func refuse(what string) {
	if refusal, ok := refusals[what]; ok {
		must(0, keeltest.RefuseSyscall(refusal.call, refusal.bits, unix.SECCOMP_FILTER_FLAG_TSYNC))
	}
}

func TestMachinesThatRefuseAPart(t *testing.T) {
	needs(t, process.CanSandbox, process.CanProtectFiles, process.CanProtectServers, process.CanLimitSockets)
	for what, tests := range map[string]string{
		"namespaces": "|NoCommandReads|AnOperatorReplaces|Network", "memory": "|WithoutNetwork|KeepsToItsPaths", "landlock": "", "descriptors": "",
	} {
		t.Run(what, func(t *testing.T) {
			cmd := exec.Command(must(os.Executable()), "-test.v", "-test.run", "WaitsForAPerson"+tests)
			cmd.Env = append(os.Environ(), "KEEL_TEST_REFUSE="+what)
			out, err := cmd.CombinedOutput()
			require.NoError(t, err, "%s", out)
			assert.NotContains(t, string(out), "SKIP")
		})
	}
}

func TestAnUnprotectedCommandWaitsForAPerson(t *testing.T) {
	refused := os.Getenv("KEEL_TEST_REFUSE")
	switch refused {
	case "":
		needs(t, process.CanSandbox, process.CanProtectFiles, process.CanProtectServers, process.CanLimitSockets)
	case "namespaces":
		require.Error(t, process.CanIsolate())
	}
	r := newRig(t, shell.Options{})
	want := map[string]string{"landlock": "no sandbox", "memory": "changing .env", "descriptors": "Keel's own ports"}[refused]
	r.call.Spec.Exec.Network = true
	for _, name := range []string{"exec", "exec_async"} {
		tool, _ := r.registry.Get(name)
		reason := func() string { return tool.(tools.Guarded).ApprovalReason(t.Context(), r.call) }
		r.call.Approved, r.call.Spec.Exec.Sandbox = false, nil
		if want == "" {
			assert.Empty(t, reason())
		} else {
			assert.Contains(t, reason(), want)
			_, err := r.use(t.Context(), name, args{Command: "true"})
			require.ErrorIs(t, err, tools.ErrNotBegun)
			r.call.Approved = true
		}
		r.ok(name, args{Command: "true"})

		r.call.Approved, r.call.Spec.Exec.Sandbox = false, new(false)
		assert.Empty(t, reason())
		r.ok(name, args{Command: "true"})
	}
}
