package process

import (
	"errors"
	"fmt"
	"os/exec"
	"syscall"
	"unsafe"

	"golang.org/x/sys/windows"
)

// start puts the command in a job that ends when its one handle is closed. A
// child that the command starts before it has joined the job escapes.
func start(path string, c Command) (stop func(), wait func() Exit, err error) {
	if c.Sandbox != nil {
		return nil, nil, errNoSandbox
	}
	cmd := &exec.Cmd{
		Path: path, Args: c.Args, Dir: c.Dir, Env: c.Env.pairs(),
		Stdout: c.Stdout, Stderr: c.Stderr, WaitDelay: drainTimeout,
		SysProcAttr: &syscall.SysProcAttr{CreationFlags: windows.CREATE_NEW_PROCESS_GROUP},
	}
	if c.Stdin != nil {
		cmd.Stdin = c.Stdin
	}
	job, err := windows.CreateJobObject(nil, nil)
	if err != nil {
		return nil, nil, fmt.Errorf("create a job object: %w", err)
	}
	stop = func() { _ = windows.CloseHandle(job) }
	if err := cmd.Start(); err != nil {
		stop()
		return nil, nil, err
	}
	if err := join(job, cmd); err != nil {
		stop()
		return nil, nil, errors.Join(fmt.Errorf("join a job object: %w", err), cmd.Process.Kill(), cmd.Wait())
	}
	return stop, func() Exit {
		_ = cmd.Wait() // ProcessState has the outcome.
		return Exit{Code: cmd.ProcessState.ExitCode()}
	}, nil
}

func join(job windows.Handle, cmd *exec.Cmd) error {
	var limits windows.JOBOBJECT_EXTENDED_LIMIT_INFORMATION
	limits.BasicLimitInformation.LimitFlags = windows.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
	_, err := windows.SetInformationJobObject(job, windows.JobObjectExtendedLimitInformation,
		uintptr(unsafe.Pointer(&limits)), uint32(unsafe.Sizeof(limits)))
	if err != nil {
		return err
	}
	var assignErr error
	err = cmd.Process.WithHandle(func(process uintptr) {
		assignErr = windows.AssignProcessToJobObject(job, windows.Handle(process))
	})
	return errors.Join(err, assignErr)
}
