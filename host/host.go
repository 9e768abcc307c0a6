// Package host runs Keel in a process: a NATS server or a connection to one, the
// agents and tools, and a client for them. The runtime command is a thin shell
// around it, and any Go program can embed it. One process may hold several.
package host

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/telemetry"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/protect"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/skills/triggers"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/shell"
)

// drainLimit is how long Close waits for the requests that it has already heard.
const drainLimit = 10 * time.Second

// Host is a running Keel.
type Host struct {
	opts   Options
	log    *slog.Logger
	server *embedded.Server
	nc     *nats.Conn
	bus    *bus.Bus
	client *keel.Client
	access access

	// rule is what the assembly in force keeps from agents.
	rule    atomic.Pointer[protect.Policy]
	builtIn []tools.Tool
	web     *http.Client
	models  *providers.Registry
	toolbox *tools.Registry
	catalog *agents.Catalog
	skills  *skills.Registry
	shell   *shell.Shell
	servers *servers

	worker    *agents.Worker
	triggers  *triggers.Runner
	telemetry *telemetry.Telemetry
	subs      []*nats.Subscription
	micro     *microService
	http      httpSide

	// started ends the time in which only start touches what reloading guards.
	started atomic.Bool
	// reloading guards the files' contents as last seen, and the last good assembly.
	reloading sync.Mutex
	seen      [2]string
	inForce   config.Config
	// refusedWith is the skills at the time, if those contents were refused.
	refusedWith *skills.Index
	// retryFiles says that Go has changed something since, which they may have lacked.
	retryFiles bool
	warned     []string
	// armed is what the triggers were last given.
	armed struct {
		sync.Mutex
		index  *skills.Index
		waitOn []string
	}
	stopWatching context.CancelFunc
	watching     sync.WaitGroup
	stopUpkeep   func()
	stopServer   func() error

	failed  chan error
	failure atomic.Pointer[error]
	closed  atomic.Bool
	close   func() error
}

// Start returns once the host is taking prompts, and has begun to resume the
// runs that were under way. The context bounds only the start.
func Start(ctx context.Context, opts Options) (*Host, error) {
	opts = opts.withDefaults()
	return startPatiently(ctx, opts, func(ctx context.Context) (*Host, error) {
		h := newHost(opts)
		if err := h.start(ctx); err != nil {
			return nil, errors.Join(h.denied(err), h.Close())
		}
		return h, nil
	})
}

// newHost returns a host that can be closed however far its start gets.
func newHost(opts Options) *Host {
	h := &Host{
		opts: opts, log: opts.Logger, web: newWebClient(), failed: make(chan error, 1), access: access{save: func() {}},
		stopWatching: func() {}, stopUpkeep: func() {}, stopServer: func() error { return nil },
	}
	h.close = sync.OnceValue(h.shutDown)
	return h
}

func (h *Host) start(ctx context.Context) (err error) {
	h.seen = contents(h.opts.configPath())
	if h.inForce, err = config.Load(h.opts.sources()); err != nil {
		return err
	}
	for _, step := range []func(context.Context) error{
		h.chooseTokens, h.connect, h.listenHTTP, h.provision, h.shareFlushes, h.assemble, h.startTelemetry,
		h.startWorker, h.startTriggers, h.startUpkeep, h.startWatching, h.serveHTTP, h.serve, h.register,
	} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (h *Host) startWorker(ctx context.Context) (err error) {
	id := rand.Text()
	if h.server != nil {
		id = "embedded" // The store's lock makes it unique, and a restart replaces its advertisement.
	}
	h.worker, err = agents.StartWorker(ctx, agents.WorkerConfig{
		Bus: h.bus, Catalog: h.catalog, Skills: h.skills, Logger: h.log, ID: id, Host: h.opts.HostName,
		Agents: h.opts.has(RoleAgents), Tools: h.opts.has(RoleTools), Middleware: h.opts.ToolMiddleware, Hooks: h.opts.Hooks,
		AddWait: triggers.AddWait, Reload: h.reload,
		Policy: h.policy, Observer: h.telemetry,
	})
	return err
}

// serve answers requests. It comes last, because answering $SRV.PING.keel says that the host is ready.
func (h *Host) serve(ctx context.Context) (err error) {
	if h.opts.has(RoleAgents) {
		if h.subs, err = serveSkills(h.bus, h.skills); err != nil {
			return err
		}
	}
	if h.servers != nil {
		subs, err := h.servers.serve(ctx, h.bus, h.worker)
		h.subs = append(h.subs, subs...)
		if err != nil {
			return err
		}
	}
	if h.micro, err = startMicro(h.bus, h.worker, h.opts, h.about()); err != nil {
		return err
	}
	return h.bus.Flush(ctx)
}

// Client returns a client on the host's connection.
func (h *Host) Client() *keel.Client { return h.client }

// Conn returns the host's NATS connection, which it closes in [Host.Close].
func (h *Host) Conn() *nats.Conn { return h.nc }

// URL returns where other processes can reach the host's NATS server, or "" if
// it opened no port. It holds no credentials; see [Host.Token].
func (h *Host) URL() string {
	if h.server != nil {
		return h.server.URL()
	}
	return "nats://" + h.nc.ConnectedAddr()
}

// Specs returns the host's agents, sorted by name, as a run would pin them.
func (h *Host) Specs() []events.AgentSpec { return h.catalog.Specs() }

// Failed delivers the reason if the host can do no more work, as after a write
// error in the embedded store, other than that of a full disk. Close it, and start another.
func (h *Host) Failed() <-chan error { return h.failed }

func (h *Host) fail(err error) {
	h.failure.CompareAndSwap(nil, &err)
	select {
	case h.failed <- err:
	default:
	}
}

// Close stops the host, and ends its commands and MCP servers. It waits for each tool that is
// not idempotent until that tool's timeout, or for [Options.StopGrace] if that is sooner; with
// neither, for 10 minutes. Other work goes on at the next start, or in another process.
func (h *Host) Close() error { return h.close() }

func (h *Host) shutDown() error {
	h.closed.Store(true)
	grace := context.Background()
	if h.opts.StopGrace > 0 {
		var cancel context.CancelFunc
		grace, cancel = context.WithTimeout(grace, h.opts.StopGrace)
		defer cancel()
	}
	if h.micro != nil {
		h.micro.stop()
	}
	h.stopWatching()
	h.watching.Wait()
	h.drainRequests()
	if h.triggers != nil {
		h.triggers.Stop()
	}
	if h.worker != nil {
		h.worker.Stop(grace)
	}
	h.stopUpkeep()        // Until now it has kept room for the tools' results.
	h.access.unregister() // Before its ports are free for another program to take.
	h.http.close()        // Until now it has answered the probes, and stored what it was sent.
	if h.servers != nil {
		h.servers.close()
	}
	if h.shell != nil {
		h.shell.Close()
		hangUp(h.toolbox.All())
	}
	h.web.CloseIdleConnections()
	if h.telemetry != nil {
		h.telemetry.Close()
	}
	if h.nc != nil {
		if h.nc.IsConnected() {
			_ = h.nc.FlushTimeout(time.Second) // Acks that are lost cost only another delivery.
		}
		h.nc.Close()
	}
	return h.stopServer()
}

func (h *Host) drainRequests() {
	if len(h.subs) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), drainLimit)
	defer cancel()
	h.bus.Drain(ctx, h.subs...)
}

// SpanIDs returns what an [Options.TracerProvider] must be made with, by
// [sdktrace.WithIDGenerator]. A run's spans end in different processes, so Keel derives
// their ids from its log. The program's other spans get random ones, as they would anyway.
func SpanIDs() sdktrace.IDGenerator { return telemetry.IDs() }

func (h *Host) startTelemetry(ctx context.Context) error {
	h.telemetry = telemetry.New(ctx, telemetry.Options{Bus: h.bus, Client: h.client, TracerProvider: h.opts.TracerProvider, Logger: h.log})
	return nil
}
