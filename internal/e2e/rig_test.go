//go:build unix

package e2e

import (
	"bytes"
	"context"
	"fmt"
	"iter"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/verified"
)

// promptly is the promised 5 s to take up a run, with a wide margin for a busy machine.
const promptly = 15 * time.Second

func TestMain(m *testing.M) {
	os.Exit(keeltest.Main(m, "../../cmd/runtime", "../../cmd/kctl"))
}

const config = `
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
agents:
  default:
    model: main/m
    permissions: {tools: {allow: ["*"]}}
tools:
  look: {subject: shop.look, idempotent: true, timeout: 10m}
  pay: {subject: shop.pay, timeout: 10m}
`

// rig is a folder with a config, a model server, and an address for the runtime's NATS.
type rig struct {
	t      testing.TB
	ctx    context.Context
	dir    string
	url    string
	model  *keeltest.Model
	nc     *nats.Conn
	client *keel.Client

	verifying sync.Once
}

func newRig(t testing.TB, config string, handle func(keeltest.Request, *keeltest.Reply)) *rig {
	if test, ok := t.(*testing.T); ok {
		test.Parallel()
	}
	r := &rig{t: t, ctx: keeltest.Context(t), dir: filepath.Join(keeltest.StoreDir(t), "my project"), model: keeltest.NewModel(t, handle)}
	r.url = fmt.Sprint("127.0.0.1:", keeltest.FreePort(t))
	require.NoError(t, os.Mkdir(r.dir, 0o700))
	if config != "" {
		r.write("keel.yaml", strings.ReplaceAll(config, "$MODEL", r.model.URL))
	}
	return r
}

// moveToDisk takes the folder out of memory, where [keeltest.StoreDir] puts it.
func (r *rig) moveToDisk() {
	dir := filepath.Join(r.t.TempDir(), filepath.Base(r.dir))
	require.NoError(r.t, os.CopyFS(dir, os.DirFS(r.dir)))
	r.dir = dir
}

func (r *rig) write(name, content string) {
	require.NoError(r.t, os.WriteFile(filepath.Join(r.dir, name), []byte(content), 0o600))
}

// process is a running command and all that it has printed.
type process struct {
	cmd            *exec.Cmd
	stdout, stderr output
	exited         chan struct{}
}

type output struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buf.Write(p)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buf.String()
}

func (r *rig) command(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(name, args...)
	cmd.Dir, cmd.Env = r.dir, append(os.Environ(), "NATS_URL=nats://"+r.url, "KEEL_LISTEN="+r.url, "KEEL_HTTP=off")
	return cmd
}

func (r *rig) spawn(name string, args ...string) *process {
	return r.startCommand(r.command(name, args...))
}

func (r *rig) startCommand(cmd *exec.Cmd) *process {
	p := &process{cmd: cmd, exited: make(chan struct{})}
	if cmd.Stdout == nil {
		cmd.Stdout, cmd.Stderr = &p.stdout, &p.stderr
	}
	require.NoError(r.t, cmd.Start())
	go func() { _ = cmd.Wait(); close(p.exited) }()
	r.t.Cleanup(func() {
		p.kill()
		if r.t.Failed() {
			r.t.Logf("%v printed:\n%s%s", cmd.Args, &p.stdout, &p.stderr)
		}
	})
	return p
}

func (p *process) signal(sig syscall.Signal) { _ = p.cmd.Process.Signal(sig) }

func (p *process) kill() {
	p.signal(syscall.SIGKILL)
	<-p.exited
}

func (r *rig) exitCode(p *process) int {
	keeltest.Receive(r.t, "the command to exit", p.exited)
	return p.cmd.ProcessState.ExitCode()
}

// do runs a command to its end, which must have the given exit code.
func (r *rig) do(code int, name string, args ...string) (stdout, stderr string) {
	r.t.Helper()
	p := r.spawn(name, args...)
	require.Equal(r.t, code, r.exitCode(p), args)
	return p.stdout.String(), p.stderr.String()
}

func (r *rig) await(out *output, text string) {
	r.t.Helper()
	keeltest.Eventually(r.t, fmt.Sprintf("%q to be printed", text), func() bool { return strings.Contains(out.String(), text) })
}

// serve starts a runtime, and returns when it is ready and the test is connected to it.
func (r *rig) serve(args ...string) *process {
	return r.connect(r.spawn("runtime", args...))
}

// connect waits until a runtime is ready, and connects the test to it.
func (r *rig) connect(p *process) *process {
	r.await(&p.stdout, "Keel is ready")
	if r.nc == nil {
		var err error
		r.nc = keeltest.NATS{URL: r.url}.Connect(r.t)
		r.client, err = keel.New(r.nc)
		require.NoError(r.t, err)
	}
	keeltest.Eventually(r.t, "a ping", func() bool {
		_, err := r.nc.Request(micro.APIPrefix+".PING.keel", nil, time.Second)
		return err == nil
	})
	r.t.Cleanup(func() {
		if _, isTest := r.t.(*testing.T); isTest && r.nc.FlushTimeout(time.Second) == nil {
			r.verifying.Do(func() { verified.AllRuns(r.t, r.client) })
		}
	})
	return p
}

// worker starts a runtime on a NATS server that the test keeps.
func (r *rig) worker(args ...string) *process {
	if r.nc == nil {
		r.url = strings.TrimPrefix(keeltest.Server(r.t).URL, "nats://")
	}
	return r.serve(append(args, "--nats", r.url)...)
}

// service answers a tool's subject. A handler that returns "" does not reply.
func (r *rig) service(subject string, handle func(*nats.Msg) string) {
	_, err := r.nc.Subscribe(subject, func(msg *nats.Msg) {
		if reply := handle(msg); reply != "" {
			_ = msg.Respond([]byte(reply))
		}
	})
	require.NoError(r.t, err)
	require.NoError(r.t, r.nc.Flush())
}

func (r *rig) prompt(text string) string {
	ref, err := r.client.Prompt(r.ctx, "", keel.Prompt{Text: text})
	require.NoError(r.t, err)
	return ref.Run
}

func (r *rig) follow(run string) iter.Seq2[events.Event, error] { return r.client.Follow(r.ctx, run) }

func (r *rig) collect(run string) keeltest.Log {
	r.t.Helper()
	return keeltest.Collect(r.t, r.follow(run))
}

func parseEvents(t testing.TB, lines string) keeltest.Log {
	return keeltest.Collect(t, func(yield func(events.Event, error) bool) {
		for line := range strings.Lines(lines) {
			var e events.Event
			if err := e.UnmarshalJSON([]byte(line)); !yield(e, err) {
				return
			}
		}
	})
}

func echo(req keeltest.Request, reply *keeltest.Reply) { reply.Say(req.Prompt()) }

func (r *rig) read(name string) string {
	content, err := os.ReadFile(filepath.Join(r.dir, name))
	require.NoError(r.t, err)
	return string(content)
}

func (r *rig) contentOf(name string) string {
	content, _ := os.ReadFile(filepath.Join(r.dir, name)) // A missing file has none.
	return string(content)
}

func (r *rig) stop(p *process) {
	p.signal(syscall.SIGTERM)
	require.Zero(r.t, r.exitCode(p))
}

// callThenReport is a model that calls a tool, and repeats its result.
func callThenReport(tool string) func(keeltest.Request, *keeltest.Reply) {
	return func(req keeltest.Request, reply *keeltest.Reply) {
		if results := req.Results(); results != nil {
			reply.Say(results...)
		} else {
			reply.Call(tool, "{}")
		}
	}
}

// callsOrCounts calls the tool that a prompt names, and otherwise says how many messages it was shown.
func callsOrCounts(req keeltest.Request, reply *keeltest.Reply) {
	if name, arguments, _ := strings.Cut(req.Prompt(), " "); strings.HasPrefix(arguments, "{") && req.Results() == nil {
		reply.Call(name, arguments)
	} else {
		reply.Say(fmt.Sprint(len(req.Messages)))
	}
}
