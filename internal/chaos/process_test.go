//go:build linux

package chaos

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/keel-agents/keel/internal/keeltest"
)

// The programs that TestMain builds.
const runtimeBinary, serverBinary = "runtime", "nats-server"

func TestMain(m *testing.M) {
	os.Exit(keeltest.Main(m, "../../cmd/runtime", "github.com/nats-io/nats-server/v2"))
}

// process is a program that can be killed and started again. One goroutine at a time may use it.
type process struct {
	trial *trial
	name  string
	args  []string
	// ready is what it prints once it serves.
	ready string
	// launch starts it. The channel closes once it has exited.
	launch func(*exec.Cmd, <-chan struct{}) error

	cmd    *exec.Cmd
	exited chan struct{}
	// printed is how long its log was when it last started.
	printed int
}

func (tr *trial) process(name, ready string, args ...string) *process {
	p := &process{trial: tr, name: name, args: args, ready: ready, launch: startOnOwnThread}
	tr.t.Cleanup(p.kill)
	return p
}

// startOnOwnThread keeps the thread that starts a process for as long as that lives. Pdeathsig
// kills the process when that thread ends, as one does that [startIntercepted] has taken.
func startOnOwnThread(cmd *exec.Cmd, exited <-chan struct{}) error {
	started := make(chan error)
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			<-exited
		}
	}()
	return <-started
}

func (p *process) logPath() string { return filepath.Join(p.trial.dir, p.name+".log") }

func (p *process) log() []byte {
	log, _ := os.ReadFile(p.logPath()) // There is none before the first start.
	return log
}

// start returns once the process is ready. As a supervisor would, it tries again
// if the process exits first, which a runtime does if it cannot reach its servers.
func (p *process) start() {
	for giveUp := time.Now().Add(keeltest.Patience); time.Now().Before(giveUp); time.Sleep(20 * time.Millisecond) {
		if !p.alive() {
			if err := p.spawn(); err != nil {
				p.trial.find(brokenRig, "start %s: %v", p.name, err)
				return
			}
		}
		if p.isReady() {
			return
		}
	}
	p.trial.find(died, "%s does not get ready", p.name)
}

func (p *process) isReady() bool { return bytes.Contains(p.log()[p.printed:], []byte(p.ready)) }

func (p *process) spawn() error {
	log, err := os.OpenFile(p.logPath(), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	p.printed = len(p.log())
	cmd, exited := exec.Command(p.args[0], p.args[1:]...), make(chan struct{})
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = p.trial.dir, append(os.Environ(), "WORKER="+p.name), log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} // A test that times out runs no cleanup.
	if err := p.launch(cmd, exited); err != nil {
		return err
	}
	p.cmd, p.exited = cmd, exited
	go func() { _ = cmd.Wait(); close(exited) }()
	return nil
}

func (p *process) alive() bool {
	select {
	case <-p.exited:
		return false
	default:
		return p.cmd != nil
	}
}

// signal also notes a process that has ended when nobody told it to.
func (p *process) signal(sig syscall.Signal) {
	if !p.alive() {
		p.trial.find(died, "%s exited by itself", p.name)
		return
	}
	_ = p.cmd.Process.Signal(sig)
}

// stop sends a signal, and waits for the process to end.
func (p *process) stop(sig syscall.Signal) {
	p.signal(sig)
	<-p.exited
}

func (p *process) kill() {
	if p.alive() {
		p.stop(syscall.SIGKILL)
	}
}
