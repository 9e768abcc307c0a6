//go:build unix && !linux

package process

import (
	"os"
	"syscall"
)

// Here orphans go to the system, so the tree is the command's process group.

func executable() (string, error) { return os.Executable() }

func isolate(*syscall.SysProcAttr, *Sandbox) {}

func spawn(req request, _ *currentPolicy) (pid int, err error) {
	if req.Sandbox != nil {
		return 0, errNoSandbox
	}
	return spawnPlain(req, &syscall.SysProcAttr{Setpgid: true})
}

func (s *supervisor) alive() bool { return s.hasChildren || syscall.Kill(-s.command, 0) == nil }

func (s *supervisor) signal(sig syscall.Signal) { _ = syscall.Kill(-s.command, sig) }
