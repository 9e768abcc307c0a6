package process

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// executable works even after an upgrade has replaced the file.
func executable() (string, error) { return "/proc/self/exe", nil }

func spawn(req request, policies *currentPolicy) (pid int, err error) {
	// Orphans come to a subreaper, so that a daemon cannot leave the tree.
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return 0, fmt.Errorf("become a subreaper: %w", err)
	}
	// What the runtime inherited open would bypass the sandbox. Only kernels too old
	// for one refuse this.
	_ = unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)
	attr := &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if req.Sandbox == nil {
		return spawnPlain(req, attr)
	}
	return spawnSandboxed(req, attr, policies)
}

// alive reports whether any of the tree was left at the last reap. Every orphan becomes a child here.
func (s *supervisor) alive() bool { return s.hasChildren }

// signal reaches each child and its process group, once.
func (s *supervisor) signal(sig syscall.Signal) {
	self := os.Getpid()
	targets := map[int]bool{}
	entries, _ := os.ReadDir("/proc") // /proc is mounted: the supervisor was started through it.
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		parent, group := parentAndGroup(pid)
		switch {
		case parent != self:
		case group > 1 && group != self:
			targets[-group] = true
		default:
			targets[pid] = true
		}
	}
	for target := range targets {
		_ = syscall.Kill(target, sig) // It may have gone.
	}
}

// parentAndGroup returns zeros for a process that has gone.
func parentAndGroup(pid int) (parent, group int) {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	// The name comes first, in brackets, and may hold anything.
	afterName := stat[bytes.LastIndexByte(stat, ')')+1:]
	var state string
	_, _ = fmt.Sscan(string(afterName), &state, &parent, &group)
	return parent, group
}
