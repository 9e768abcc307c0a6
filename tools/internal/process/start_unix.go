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

	"github.com/keel-agents/keel/internal/protect"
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

// A helper is this executable, run again under a name that an init function
// recognises. It gets an order on one pipe, and reports on another.
type helper struct {
	orders, reports *os.File
	encoder         *gob.Encoder
	decoder         *gob.Decoder
}

// order is the part of a [Command] that crosses to a helper. It travels as gob,
// since paths and arguments need not be UTF-8. Gob leaves out the function in [Walls].
type order struct {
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
func startHelper(name string, cmd *exec.Cmd, o order) (*helper, error) {
	self, err := executable()
	if err != nil {
		return nil, err
	}
	theirOrders, orders, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	reports, theirReports, err := os.Pipe()
	if err != nil {
		closeAll(theirOrders, orders)
		return nil, err
	}
	cmd.Path, cmd.Args, cmd.ExtraFiles = self, []string{name}, append([]*os.File{theirOrders, theirReports}, cmd.ExtraFiles...)
	err = cmd.Start()
	closeAll(theirOrders, theirReports)
	if err != nil {
		closeAll(orders, reports)
		return nil, fmt.Errorf("start %s: %w", name, err)
	}
	h := &helper{orders: orders, reports: reports, encoder: gob.NewEncoder(orders), decoder: gob.NewDecoder(reports)}
	_ = h.encoder.Encode(o) // If the helper has died, its missing report shows it.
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

func (p parent) tell(r report) { _ = p.encoder.Encode(r) } // A parent that has died needs no report.

// become turns this process into the helper of a name, and never returns, if
// that is what it was started as.
func become(name string, work func(order, parent) error) {
	if len(os.Args) != 1 || os.Args[0] != name {
		return
	}
	const ordersFD, reportsFD = 3, 4
	syscall.CloseOnExec(ordersFD)
	syscall.CloseOnExec(reportsFD)
	p := parent{decoder: gob.NewDecoder(os.NewFile(ordersFD, "orders")), encoder: gob.NewEncoder(os.NewFile(reportsFD, "reports"))}
	var o order
	err := p.decoder.Decode(&o)
	if err == nil {
		err = work(o, p)
	}
	if err != nil {
		p.tell(report{Failure: err.Error()})
	}
	syscall.Exit(0) // os.Exit would run the hooks of the race detector and of coverage.
}

// ruleEvery is how soon a running command is held to a new skills folder, or to where a link leads now.
const ruleEvery = time.Second

// located is a rule, and its places.
type located struct {
	rule    protect.Policy
	checker *protect.Checker
}

// currentRule is the last that the supervisor was sent.
type currentRule struct{ atomic.Pointer[located] }

// sendRules follows an order that has walls, until the supervisor's pipe is closed.
func (h *helper) sendRules(rule func() protect.Policy, stopped <-chan struct{}) {
	for h.encoder.Encode(rule()) == nil {
		select {
		case <-stopped:
			return
		case <-time.After(ruleEvery):
		}
	}
}

// receive waits for the next rule. It fails once the parent has closed its pipe, or died.
func (c *currentRule) receive(o order, p parent) error {
	var rule protect.Policy
	if err := p.decoder.Decode(&rule); err != nil {
		return err
	}
	c.Store(&located{rule: rule, checker: rule.Checker(o.Dir, o.Sandbox.Walls.Scratch)})
	return nil
}
