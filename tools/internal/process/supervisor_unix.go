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

func init() { become(supervisorName, supervise) }

// supervisor reaps and signals from one goroutine, so that no child's id can be
// reused between finding and signalling it.
type supervisor struct {
	command   int
	exit      *Exit
	childDied chan os.Signal
}

func supervise(o order, p parent) error {
	s := supervisor{childDied: make(chan os.Signal, 1)}
	signal.Notify(s.childDied, syscall.SIGCHLD)
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	rules := &currentRule{}
	if o.Sandbox.hasWalls() {
		if err := rules.receive(o, p); err != nil {
			return err
		}
	}
	go func() {
		for {
			if err := rules.receive(o, p); err != nil { // Without walls, only the pipe's end comes.
				stop <- syscall.SIGHUP
				return
			}
		}
	}()

	var err error
	if s.command, err = spawn(o, rules); err != nil {
		return err
	}
	p.tell(report{})
	s.await(stop)
	s.end(o.Grace)
	if s.exit == nil {
		s.exit = &Exit{Code: -1, Signal: syscall.SIGKILL.String()}
	}
	p.tell(report{Exit: *s.exit})
	return nil
}

// spawnPlain starts a command that has no sandbox.
func spawnPlain(o order, attr *syscall.SysProcAttr) (pid int, err error) {
	cmd := &exec.Cmd{
		// Gob turns an empty list into nil, which would mean this process's environment.
		Path: o.Path, Args: o.Args, Dir: o.Dir, Env: append([]string{}, o.Env...),
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, SysProcAttr: attr,
	}
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	return cmd.Process.Pid, nil
}

// await returns when the command has ended, or must.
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

// end asks what is left to go, and then kills it a generation at a time: the
// children of each process that dies become the supervisor's own.
func (s *supervisor) end(grace time.Duration) {
	if !s.alive() {
		return
	}
	s.signal(syscall.SIGTERM)
	for began := time.Now(); s.alive() && time.Since(began) < grace+killTimeout; {
		if time.Since(began) >= grace {
			s.signal(syscall.SIGKILL)
		}
		select {
		case <-s.childDied:
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// reap collects the children that have ended, and reports whether any are left.
func (s *supervisor) reap() bool {
	for {
		var status syscall.WaitStatus
		switch pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG, nil); {
		case errors.Is(err, syscall.EINTR):
		case pid <= 0:
			return err == nil
		case pid == s.command:
			s.exit = new(exitOf(status))
		}
	}
}
