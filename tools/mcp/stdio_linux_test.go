package mcp_test

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func gone(pid int) bool { return syscall.Kill(pid, 0) != nil }

func TestNothingIsLeftBehind(t *testing.T) {
	for name, end := range map[string]func(*rig){
		"by Remove": func(r *rig) { require.NoError(r.t, r.Remove("s")) },
		"by Close":  func(r *rig) { r.Close() },
		"by Add":    func(r *rig) { r.up(program("sdk")) },
		"by a crash": func(r *rig) {
			_, err := r.try(r.tool("s__crash"), "{}")
			require.Error(r.t, err)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			config := program("sdk")
			config.Env["LINGER"] = "after its input closes"
			r.up(config)
			var server, daemon int
			must(fmt.Sscan(r.call(r.tool("s__daemon"), "{}"), &server, &daemon))
			require.False(t, gone(daemon))
			end(r)
			assert.True(t, gone(server) && gone(daemon))
		})
	}
}

func TestNothingIsLeftBehindByAKilledRuntime(t *testing.T) {
	runtime := exec.Command(must(os.Executable()))
	runtime.Env = append(os.Environ(), roleVariable+"=runtime")
	runtime.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	stdout := must(runtime.StdoutPipe())
	require.NoError(t, runtime.Start())
	var server, daemon int
	must(fmt.Fscan(stdout, &server, &daemon))
	require.False(t, gone(daemon))

	require.NoError(t, runtime.Process.Kill())
	require.Error(t, runtime.Wait())
	assert.Eventually(t, func() bool { return gone(server) && gone(daemon) }, patience, tick)
}
