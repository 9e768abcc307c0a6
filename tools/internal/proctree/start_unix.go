//go:build unix

package proctree

import (
	"errors"
	"fmt"
	"os/exec"
	"syscall"
)

func start(path string, c Command) (stop func(), wait func() Exit, err error) {
	// The supervisor keeps this process's folder and environment, which the init
	// functions of other packages may count on.
	cmd := &exec.Cmd{
		Stdout: c.Stdout, Stderr: c.Stderr, WaitDelay: drainTimeout,
		// Its own session keeps it from signals to our group, and the command from our terminal.
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if c.Stdin != nil {
		cmd.Stdin = c.Stdin
	}
	isolate(cmd.SysProcAttr, c.Sandbox)
	supervisor, err := startHelper(supervisorName, cmd, order{
		Path: path, Args: c.Args, Dir: c.Dir, Env: c.Env.pairs(), Grace: c.Grace, Sandbox: c.Sandbox,
	})
	if err != nil {
		return nil, nil, err
	}
	stopped := make(chan struct{})
	stop = func() {
		close(stopped)
		supervisor.orders.Close()
	}
	if c.Sandbox.hasWalls() {
		go supervisor.sendRules(c.Sandbox.Walls.Rule, stopped)
	}
	wait = func() Exit {
		defer supervisor.reports.Close()
		last, err := supervisor.next()
		_ = cmd.Wait() // The state says it all.
		if err != nil {
			return exitOf(cmd.ProcessState.Sys().(syscall.WaitStatus))
		}
		return last.Exit
	}
	first, err := supervisor.next()
	if err == nil && first.Failure == "" {
		return stop, wait, nil
	}
	stop()
	if exit := wait(); err != nil {
		return nil, nil, fmt.Errorf("%s ended before it started the command (%s)", supervisorName, exit)
	}
	return nil, nil, errors.New(first.Failure)
}

func exitOf(status syscall.WaitStatus) Exit {
	if status.Signaled() {
		return Exit{Code: -1, Signal: status.Signal().String()}
	}
	return Exit{Code: status.ExitStatus()}
}
