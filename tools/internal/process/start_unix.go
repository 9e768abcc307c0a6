//go:build unix

package process

import (
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/keel-agents/keel/tools/protect"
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
	supervisor, err := startHelper(supervisorName, cmd, request{
		Path: path, Args: c.Args, Dir: c.Dir, Env: c.Env.pairs(), Grace: c.Grace, Sandbox: c.Sandbox,
	})
	if err != nil {
		return nil, nil, err
	}
	stopped := make(chan struct{})
	stop = func() {
		close(stopped)
		supervisor.requests.Close()
	}
	if c.Sandbox.hasProtection() {
		go supervisor.sendPolicies(c.Sandbox.Protection.Policy, stopped)
	}
	wait = func() Exit {
		defer supervisor.reports.Close()
		last, err := supervisor.next()
		_ = cmd.Wait() // ProcessState has the outcome.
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
	exit := wait()
	if err != nil {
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

// helper is a child process that is this executable, run under a name that an init function recognises: the
// supervisor or the launcher. It reads a request from one pipe, and reports on another.
type helper struct {
	requests, reports *os.File
	encoder           *gob.Encoder
	decoder           *gob.Decoder
}

// request is the part of a [Command] that is sent to a helper. It is encoded with gob, since paths and
// arguments need not be UTF-8. Gob leaves out the function in [Protection].
type request struct {
	Path, Dir string
	Args, Env []string
	Grace     time.Duration
	Sandbox   *Sandbox
}

// report says that a command could not start, that it has, or how it ended.
type report struct {
	Failure string
	Exit    Exit
}

// startHelper starts cmd, which lacks only its program, as the helper of a name.
func startHelper(name string, cmd *exec.Cmd, req request) (*helper, error) {
	self, err := executable()
	if err != nil {
		return nil, err
	}
	theirRequests, requests, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	reports, theirReports, err := os.Pipe()
	if err != nil {
		closeAll(theirRequests, requests)
		return nil, err
	}
	cmd.Path, cmd.Args, cmd.ExtraFiles = self, []string{name}, append([]*os.File{theirRequests, theirReports}, cmd.ExtraFiles...)
	err = cmd.Start()
	closeAll(theirRequests, theirReports)
	if err != nil {
		closeAll(requests, reports)
		return nil, fmt.Errorf("start %s: %w", name, err)
	}
	h := &helper{requests: requests, reports: reports, encoder: gob.NewEncoder(requests), decoder: gob.NewDecoder(reports)}
	_ = h.encoder.Encode(req) // If the helper has died, its missing report shows it.
	return h, nil
}

func (h *helper) next() (report, error) {
	var r report
	err := h.decoder.Decode(&r)
	return r, err
}

func closeAll(files ...*os.File) {
	for _, file := range files {
		file.Close()
	}
}

// parent is the process that started this one as a helper.
type parent struct {
	decoder *gob.Decoder
	encoder *gob.Encoder
}

func (p parent) send(r report) { _ = p.encoder.Encode(r) } // A parent that has died needs no report.

// runAsHelper returns at once unless this process was started as the named helper. Otherwise it does the
// helper's work and exits.
func runAsHelper(name string, work func(request, parent) error) {
	if len(os.Args) != 1 || os.Args[0] != name {
		return
	}
	const requestsFD, reportsFD = 3, 4
	syscall.CloseOnExec(requestsFD)
	syscall.CloseOnExec(reportsFD)
	p := parent{decoder: gob.NewDecoder(os.NewFile(requestsFD, "orders")), encoder: gob.NewEncoder(os.NewFile(reportsFD, "reports"))}
	var req request
	err := p.decoder.Decode(&req)
	if err == nil {
		err = work(req, p)
	}
	if err != nil {
		p.send(report{Failure: err.Error()})
	}
	syscall.Exit(0) // os.Exit would run the hooks of the race detector and of coverage.
}

// policyInterval is how soon a change of the policy, such as a new skills folder, reaches a running command.
const policyInterval = time.Second

// resolvedPolicy is a policy and its checker for the command's workspace.
type resolvedPolicy struct {
	policy  protect.Policy
	checker *protect.Checker
}

// currentPolicy is the last policy that the supervisor received.
type currentPolicy struct{ atomic.Pointer[resolvedPolicy] }

// sendPolicies sends the supervisor the current policy at once, and then at each interval until the command
// is stopped.
func (h *helper) sendPolicies(policy func() protect.Policy, stopped <-chan struct{}) {
	for {
		if err := h.encoder.Encode(policy()); err != nil {
			return
		}
		select {
		case <-stopped:
			return
		case <-time.After(policyInterval):
		}
	}
}

// receive waits for the next policy. It fails once the parent has closed its pipe, or died.
func (c *currentPolicy) receive(req request, p parent) error {
	var policy protect.Policy
	if err := p.decoder.Decode(&policy); err != nil {
		return err
	}
	c.Store(&resolvedPolicy{policy: policy, checker: policy.Checker(req.Dir, req.Sandbox.Protection.TempDir)})
	return nil
}
