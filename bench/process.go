package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/keel-agents/keel/bench/internal/probe"
	"github.com/keel-agents/keel/bench/internal/work"
)

// disk says what is done to a worker's flushes. By default they are left alone.
type disk struct {
	counted bool
	delay   time.Duration
}

// process is a running worker, with any server that it started. After its first
// failure it does nothing, and stop returns the reason.
type process struct {
	// ready is from its start until it took orders.
	ready measured

	cmd     *exec.Cmd
	in      io.WriteCloser
	out     *json.Decoder
	log     bytes.Buffer
	flushes *probe.Flushes
	err     error
}

// measured is a worker's figures for a task, and what was seen from outside meanwhile.
type measured struct {
	work.Figures
	cpu     time.Duration
	memory  int
	flushes int
	held    time.Duration
}

func (m measured) rate() float64 { return float64(m.Count) / m.Elapsed.Seconds() }

// each divides a total by the number of runs.
func (m measured) each(total float64) float64 { return total / float64(m.Count) }

func startProcess(ctx context.Context, s *system, setup work.Setup, d disk) *process {
	p := &process{cmd: exec.CommandContext(ctx, s.command[0], s.command[1:]...), flushes: &probe.Flushes{}}
	p.cmd.Dir, p.cmd.Stderr, p.cmd.Cancel, p.cmd.WaitDelay = setup.Dir, &p.log, p.killGroup, time.Second
	// No key or tracing setting of the user's reaches a worker, only those of the Go runtime.
	p.cmd.Env = []string{}
	for _, name := range []string{"PATH", "GOGC", "GOMEMLIMIT", "GOMAXPROCS", "GODEBUG"} {
		if value, set := os.LookupEnv(name); set {
			p.cmd.Env = append(p.cmd.Env, name+"="+value)
		}
	}
	p.cmd.SysProcAttr = &syscall.SysProcAttr{}
	if s.offline {
		p.cmd.SysProcAttr = newNetwork()
	}
	p.cmd.SysProcAttr.Setpgid = true

	in, inErr := p.cmd.StdinPipe()
	out, outErr := p.cmd.StdoutPipe()
	p.err = errors.Join(inErr, outErr)
	if p.err != nil {
		return p
	}
	p.in, p.out = in, json.NewDecoder(out)
	began := time.Now()
	if d.counted {
		p.flushes, p.err = probe.StartCounting(p.cmd, d.delay)
	} else {
		p.err = p.cmd.Start()
	}
	setup.Variant, setup.Server, setup.Pool = s.variant, s.server, s.pool
	if p.err == nil {
		p.ready.Figures, p.err = exchange(p, setup)
		p.ready.Elapsed = time.Since(began)
	}
	return p
}

// newNetwork starts a process in a network namespace that has only loopback.
func newNetwork() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
	}
}

func exchange[Line work.Setup | work.Order](p *process, line Line) (figures work.Figures, err error) {
	err = json.NewEncoder(p.in).Encode(line)
	if err == nil {
		err = p.out.Decode(&figures)
	}
	if err != nil {
		return figures, fmt.Errorf("the worker did not answer: %w", err)
	}
	return figures, nil
}

func (p *process) do(order work.Order) (m measured) {
	if p.err != nil {
		return m
	}
	tree := probe.Tree(p.cmd.Process.Pid)
	flushes, held := p.flushes.Total()
	cpu, peak := tree.CPU(), tree.WatchMemory()
	m.Figures, p.err = exchange(p, order)
	m.flushes, m.held = p.flushes.Total()
	m.cpu, m.flushes, m.held, m.memory = tree.CPU()-cpu, m.flushes-flushes, m.held-held, peak()
	return m
}

// stop lets the worker close its store.
func (p *process) stop() error {
	if p.cmd.Process == nil {
		return p.err
	}
	_ = p.in.Close()
	err := errors.Join(p.err, p.cmd.Wait())
	if err != nil {
		_ = p.killGroup() // A worker that fails may leave its server.
		return fmt.Errorf("%w\n%s", err, p.log.Bytes()[max(p.log.Len()-4000, 0):])
	}
	return nil
}

// kill is stop by kill -9.
func (p *process) kill() error {
	if p.err != nil {
		return p.stop()
	}
	err := p.killGroup()
	_ = p.cmd.Wait() // It says that the worker was killed.
	return err
}

func (p *process) killGroup() error { return syscall.Kill(-p.cmd.Process.Pid, syscall.SIGKILL) }
