package shell_test

import (
	"os"
	"os/exec"
	"runtime"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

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
	refusal, ok := refusals[what]
	if !ok {
		return
	}
	var test bpf.Instruction = bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: refusal.bits, SkipFalse: 1}
	if refusal.bits == 0 {
		test = bpf.Jump{}
	}
	raw := must(bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: 0, Size: 4}, bpf.JumpIf{Cond: bpf.JumpEqual, Val: refusal.call, SkipFalse: 3},
		bpf.LoadAbsolute{Off: 16, Size: 4}, test,
		bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)}, bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW},
	}))
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	must(0, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	filter := unix.SockFprog{Len: uint16(len(raw)), Filter: (*unix.SockFilter)(unsafe.Pointer(&raw[0]))}
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&filter)))
	must(0, errnoOrNil(errno))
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
