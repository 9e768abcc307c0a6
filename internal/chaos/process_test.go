//go:build linux

package chaos

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	toxiproxy "github.com/Shopify/toxiproxy/v2"
	"github.com/rs/zerolog"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/keeltest"
)

// The programs that TestMain builds.
const runtimeBinary, serverBinary = "runtime", "nats-server"

func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == hookedWorker {
		serveWithHooks(os.Args[2])
	}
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
				p.trial.find(harnessFailed, "start %s: %v", p.name, err)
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
	if !slices.Contains(p.args, "--listen") { // Its index goes there. One with a server must leave its token where the users look.
		cmd.Env = append(cmd.Env, "XDG_CONFIG_HOME="+filepath.Join(p.trial.dir, "config"))
	}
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

const clusterSize = 3

// With nothing advertised but a dead end, no connection can go round its proxy.
const serverConfig = `
server_name: %[1]s
listen: %[2]q
http: %[3]q
jetstream {store_dir: %[1]s}
cluster {name: chaos, listen: %[4]q, routes: %[5]s, advertise: %[6]q, no_advertise: true}
`

// node is a process, and the proxies that all its connections to servers go through.
type node struct {
	*process
	links []*toxiproxy.Proxy
}

// cluster is three NATS servers and three workers.
type cluster struct {
	*trial
	servers, workers []node
	// clients and monitors are the servers' own addresses.
	clients, monitors []string
}

func (tr *trial) address() string { return fmt.Sprint("127.0.0.1:", keeltest.FreePort(tr.t)) }

// startCluster starts the servers, and leaves the workers to the caller.
func (tr *trial) startCluster() *cluster {
	c := &cluster{trial: tr, servers: make([]node, clusterSize)}
	var routes []string
	for range clusterSize {
		c.clients, c.monitors, routes = append(c.clients, tr.address()), append(c.monitors, tr.address()), append(routes, tr.address())
	}
	deadEnd := c.deadEnd()
	for i := range clusterSize {
		var peers []string
		for peer := range clusterSize {
			if peer != i {
				link := c.proxy(routes[peer])
				c.servers[i].links, c.servers[peer].links = append(c.servers[i].links, link), append(c.servers[peer].links, link)
				peers = append(peers, "nats://"+link.Listen)
			}
		}
		name := fmt.Sprint("server-", i)
		list, _ := json.Marshal(peers) // Strings always encode.
		tr.write(name+".conf", fmt.Sprintf(serverConfig, name, c.clients[i], c.monitors[i], routes[i], list, deadEnd))
		c.servers[i].process = tr.process(name, "Server is ready", serverBinary, "-c", name+".conf")
	}
	for _, server := range c.servers {
		server.start()
	}
	for i := range clusterSize {
		var worker node
		var urls []string
		for _, server := range c.clients {
			link := c.proxy(server)
			worker.links, urls = append(worker.links, link), append(urls, link.Listen)
		}
		worker.process = tr.worker(fmt.Sprint("worker-", i), "--nats", strings.Join(urls, ","), "--replicas", fmt.Sprint(clusterSize))
		c.workers = append(c.workers, worker)
	}
	c.awaitHealth()
	return c
}

func (c *cluster) nats() keeltest.NATS {
	return keeltest.NATS{URL: strings.Join(c.clients, ","), Replicas: clusterSize}
}

func (tr *trial) proxy(upstream string) *toxiproxy.Proxy {
	listen := tr.address()
	proxy := toxiproxy.NewProxy(toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop()), listen, listen, upstream)
	require.NoError(tr.t, proxy.Start())
	tr.t.Cleanup(proxy.Stop)
	return proxy
}

// deadEnd returns an address that is taken, and refuses every caller.
func (c *cluster) deadEnd() string {
	socket, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	require.NoError(c.t, err)
	c.t.Cleanup(func() { _ = syscall.Close(socket) })
	port := keeltest.FreePort(c.t)
	require.NoError(c.t, syscall.Bind(socket, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: port}))
	return fmt.Sprint("127.0.0.1:", port)
}

// awaitHealth waits until every server has caught up, so that the next fault leaves a majority.
func (c *cluster) awaitHealth() {
	ctx, cancel := context.WithTimeout(c.ctx, keeltest.Patience)
	defer cancel()
	for i, monitor := range c.monitors {
		for !healthy(ctx, monitor) {
			if ctx.Err() != nil {
				c.note(c.servers[i].name + " is still not healthy")
				return
			}
			time.Sleep(100 * time.Millisecond)
		}
	}
}

func healthy(ctx context.Context, monitor string) bool {
	req, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+monitor+"/healthz", nil) // The URL is well formed.
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return false
	}
	defer resp.Body.Close()
	return resp.StatusCode == http.StatusOK
}
