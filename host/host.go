// Package host runs Keel inside a Go program: an embedded NATS server or a connection to one, the
// agents and tools, and a client for them. The runtime command is a thin wrapper around it.
//
// Begin at [Start] and [Options]:
//
//	h, err := host.Start(ctx, host.Options{Config: "keel.yaml"})
//	if err != nil {
//		return err
//	}
//	defer h.Close()
//	answer, err := h.Client().Ask(ctx, "support", keel.Prompt{Text: "Where is my parcel?"})
//
// A running host takes new tools, agents, skills, models and providers through a [Registry]. One
// process may hold several hosts, each with its own store. For tests, see package hosttest.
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

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/agents/quota"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/index"
	"github.com/keel-agents/keel/host/internal/telemetry"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/notify"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/skills/triggers"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/protect"
	"github.com/keel-agents/keel/tools/shell"
)

// Host is a running Keel. Create one with [Start], and release it with [Host.Close].
// Its methods are safe for concurrent use.
type Host struct {
	opts   Options
	log    *slog.Logger
	server *embedded.Server
	nc     *nats.Conn
	bus    *bus.Bus
	client *keel.Client
	access access

	// base is the part of the policy that changes only with the config.
	base       atomic.Pointer[protect.Policy]
	builtIn    []tools.Tool
	httpClient *http.Client
	models     *providers.Registry
	tools      *tools.Registry
	catalog    *agents.Catalog
	skills     *skills.Registry
	shell      *shell.Shell
	mcp        *mcpServers // nil without the tools role

	index     *index.Index // nil if it keeps none
	quotas    *quota.Gate
	worker    *agents.Worker
	triggers  *triggers.Runner
	notifier  *notify.Notifier
	telemetry *telemetry.Telemetry
	subs      []*nats.Subscription
	micro     *microService
	http      httpServer

	// started is false while start runs, which touches the fields below without configMu.
	started atomic.Bool
	// configMu guards the fields from here to warned.
	configMu sync.Mutex
	seen     configFiles   // As last read, whether or not they were accepted.
	current  config.Config // The last one that was accepted.
	// rejectedWith is nil unless seen was rejected. It is then the skills of that moment:
	// once they differ, the files are worth another try.
	rejectedWith *skills.Index
	// retryFiles means that a Registry has changed since, which may have supplied what the files lacked.
	retryFiles bool
	warned     []string
	// triggerInputs is what the trigger runner was last given.
	triggerInputs struct {
		sync.Mutex
		index  *skills.Index
		waitOn []string
	}
	stopWatching    context.CancelFunc
	watching        sync.WaitGroup
	stopMaintenance func()
	sealing         sync.Mutex // Held through each pass of the sealer.
	stopServer      func() error

	failed  chan error
	failure atomic.Pointer[error]
	closed  atomic.Bool
	close   func() error
}

// Start starts a host. It returns once the host takes prompts, and has begun to resume the runs
// that were under way. ctx bounds only the start: the host runs until [Host.Close].
//
// With [Options.NATS], Start waits until that server or cluster is ready, or ctx ends.
//
// It fails if the config is invalid, and with [embedded.ErrLocked] if another process has the store,
// [embedded.ErrListen] or [ErrHTTPListen] if a port cannot be opened, and [embedded.ErrNeedsToken]
// or [ErrHTTPNeedsToken] if a port would be open to other machines without a token.
// After an error, nothing is left running.
func Start(ctx context.Context, opts Options) (*Host, error) {
	opts = opts.withDefaults()
	return retryUntilNATSReady(ctx, opts, func(ctx context.Context) (*Host, error) {
		h := newHost(opts)
		if err := h.start(ctx); err != nil {
			return nil, errors.Join(h.explainDenied(err), h.Close())
		}
		return h, nil
	})
}

// start is what a process is made of, in order. shutdown takes it apart.
func (h *Host) start(ctx context.Context) error {
	for _, step := range []func(context.Context) error{
		h.readConfig,       // keel.yaml and .env
		h.chooseTokens,     // what clients of NATS and HTTP must present
		h.connect,          // the embedded server, or the user's
		h.listenHTTP,       // the port only; it is served further down
		h.provision,        // the streams and buckets
		h.shareFlushes,     // group commit for the embedded server
		h.prepareQuotas,    // what limits each caller's spending
		h.prepareAuth,      // what checks the HTTP API's token, keys and JWTs
		h.prepareNotifier,  // what posts events to the endpoints under notify
		h.startIndex,       // what answers lists and searches
		h.assemble,         // the registries of models, tools, MCP servers, skills and agents
		h.startTelemetry,   // metrics and spans
		h.startWorker,      // the consumers that run agents and tools
		h.startTriggers,    // what turns events and schedules into prompts
		h.startMaintenance, // the store's space limit, sealing, retention and the totals of usage
		h.startWatching,    // reloads of the config and skills
		h.serveHTTP,        // the API, webhooks and console
		h.serveNATS,        // requests on NATS; answering a ping means ready
		h.register,         // the local record by which kctl finds this process
	} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// newHost returns a host that can be closed however far its start gets.
func newHost(opts Options) *Host {
	h := &Host{
		opts: opts, log: opts.Logger, httpClient: newHTTPClient(), failed: make(chan error, 1), access: access{save: func() {}},
		stopWatching: func() {}, stopMaintenance: func() {}, stopServer: func() error { return nil },
	}
	h.close = sync.OnceValue(h.shutdown)
	return h
}

func (h *Host) startTelemetry(ctx context.Context) error {
	h.telemetry = telemetry.New(ctx, telemetry.Options{Bus: h.bus, Client: h.client, TracerProvider: h.opts.TracerProvider, Logger: h.log})
	return nil
}

// prepareNotifier comes before the config is applied, which gives it the endpoints.
func (h *Host) prepareNotifier(context.Context) error {
	h.notifier = notify.New(notify.Options{Bus: h.bus, Transport: h.httpClient.Transport, PublicURL: h.PublicURL(), Send: h.opts.has(RoleTriggers), Logger: h.log})
	return nil
}

func (h *Host) startWorker(ctx context.Context) (err error) {
	id := rand.Text()
	if h.server != nil {
		id = "embedded" // The store's lock makes it unique, and a restart replaces its advertisement.
	}
	h.worker, err = agents.StartWorker(ctx, agents.WorkerConfig{
		Bus: h.bus, Catalog: h.catalog, Skills: h.skills, Logger: h.log, ID: id, Host: h.opts.HostName, PublicURL: h.PublicURL(),
		Agents: h.opts.has(RoleAgents), Tools: h.opts.has(RoleTools), Middleware: h.opts.ToolMiddleware, Hooks: h.opts.Hooks,
		AddWait: triggers.AddWait, CheckWatch: triggers.CheckWatch, Reload: h.reload, KeepPrompt: h.sealAfter,
		Observer: h.telemetry, Quotas: h.quotas,
		IsSecret: func(workspace, path string) bool { return h.policy().Checker(workspace, "").IsSecret(path) },
	})
	return err
}

// Client returns a client on the host's connection. It works until [Host.Close].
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

// Specs returns the host's agents, sorted by name, with their models, tools and defaults
// resolved as a run that started now would have them.
func (h *Host) Specs() []events.AgentSpec { return h.catalog.Specs() }

// Failed returns a channel that receives an error if the host can do no more work: NATS has
// closed the connection, the HTTP server has failed, or the embedded store had a write error other
// than a full disk. Close the host then, and start another. The channel is never closed.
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
//
// Close may be called more than once, and returns the same result each time.
func (h *Host) Close() error { return h.close() }

func (h *Host) shutdown() error {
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
	if h.notifier != nil {
		h.notifier.Stop()
	}
	h.stopMaintenance()   // Not before the worker: it keeps space free for the tools' results.
	h.access.unregister() // Before its ports are free for another program to take.
	h.http.close()        // Late, so that probes are answered and events stored while tools finish.
	if h.index != nil {
		h.index.Stop()
	}
	if h.mcp != nil {
		h.mcp.close()
	}
	if h.shell != nil {
		h.shell.Close()
		closeIdleConnections(h.tools.All())
	}
	h.httpClient.CloseIdleConnections()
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
