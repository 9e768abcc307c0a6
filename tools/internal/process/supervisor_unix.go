//go:build unix

package process

import (
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"
)

const (
	supervisorName = "keel-supervisor"
	// killTimeout gives up on processes that cannot be killed, such as another user's.
	killTimeout = 5 * time.Second
)

func init() { runAsHelper(supervisorName, supervise) }

// supervisor reaps and signals from one goroutine, so that no child's id can be
// reused between finding and signalling it.
type supervisor struct {
	command     int   // The command's process id.
	exit        *Exit // Nil until the command has been reaped.
	hasChildren bool  // As of the last reap.
	childDied   chan os.Signal
}

// supervise is the supervisor's main function. It starts the command, waits for its end or for a reason to
// stop it, terminates what is left, and reports the exit.
func supervise(req request, p parent) error {
	s := supervisor{childDied: make(chan os.Signal, 1)}
	signal.Notify(s.childDied, syscall.SIGCHLD)
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	policies := &currentPolicy{}
	if req.Sandbox.hasProtection() {
		if err := policies.receive(req, p); err != nil {
			return err
		}
	}
	go func() {
		for {
			if err := policies.receive(req, p); err != nil { // Without Protection, this just waits for the pipe to close.
				stop <- syscall.SIGHUP
				return
			}
		}
	}()

	pid, err := spawn(req, policies)
	if err != nil {
		return err
	}
	s.command = pid
	p.send(report{})
	s.await(stop)
	s.terminate(req.Grace)
	if s.exit == nil {
		s.exit = &Exit{Code: -1, Signal: syscall.SIGKILL.String()}
	}
	p.send(report{Exit: *s.exit})
	return nil
}

// spawnPlain starts a command that has no sandbox.
func spawnPlain(req request, attr *syscall.SysProcAttr) (pid int, err error) {
	cmd := &exec.Cmd{
		// Gob turns an empty list into nil, which would mean this process's environment.
		Path: req.Path, Args: req.Args, Dir: req.Dir, Env: append([]string{}, req.Env...),
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, SysProcAttr: attr,
	}
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	return cmd.Process.Pid, nil
}

// await returns when the command has ended, or must be stopped.
func (s *supervisor) await(stop <-chan os.Signal) {
	for s.exit == nil {
		select {
		case <-s.childDied:
			s.reap()
		case <-stop:
			return
		}
	}
}

// terminate sends SIGTERM to what is left of the tree, and SIGKILL after grace. It kills one generation at a
// time, since the children of each dead process become the supervisor's own.
func (s *supervisor) terminate(grace time.Duration) {
	s.reap()
	if !s.alive() {
		return
	}
	s.signal(syscall.SIGTERM)
	began := time.Now()
	for {
		s.reap()
		if !s.alive() || time.Since(began) >= grace+killTimeout {
			return
		}
		if time.Since(began) >= grace {
			s.signal(syscall.SIGKILL)
		}
		select {
		case <-s.childDied:
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// reap collects the children that have ended, and records whether any are left.
func (s *supervisor) reap() {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		switch {
		case errors.Is(err, syscall.EINTR):
		case pid <= 0:
			s.hasChildren = err == nil
			return
		case pid == s.command:
			s.exit = new(exitOf(status))
		}
	}
}
