// Package host runs Keel in a process: a NATS server or a connection to one, the
// agents and tools, and a client for them. The runtime command is a thin shell
// around it, and any Go program can embed it. One process may hold several.
package host

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/tools/shell"
)

// drainLimit is how long Close waits for tools that cannot be run again.
const drainLimit = time.Minute

// Host is a running Keel.
type Host struct {
	log     *slog.Logger
	server  *embedded.Server
	nc      *nats.Conn
	client  *keel.Client
	catalog *agents.Catalog
	worker  *agents.Worker
	micro   *microService
	shell   *shell.Shell
	servers *servers
	failed  chan error
	close   func() error
}

// Start returns once the host is taking prompts, and has begun to resume the
// runs that were under way. The context bounds only the start.
func Start(ctx context.Context, opts Options) (*Host, error) {
	opts.Logger, opts.Data = cmp.Or(opts.Logger, slog.Default()), cmp.Or(opts.Data, ".keel")
	opts.Replicas, opts.HostName = max(opts.Replicas, 1), cmp.Or(opts.HostName, agents.DefaultHost)
	h := &Host{log: opts.Logger, failed: make(chan error, 1)}
	h.close = sync.OnceValue(h.shutDown)
	if err := h.start(ctx, opts); err != nil {
		return nil, errors.Join(err, h.Close())
	}
	return h, nil
}

func (h *Host) start(ctx context.Context, opts Options) error {
	env, err := config.LoadEnv(config.EnvFile(opts.Config))
	if err != nil {
		return err
	}
	file := &config.File{}
	if opts.Config != "" {
		if file, err = config.Load(opts.Config, env); err != nil {
			return err
		}
	}
	if err := h.connect(opts); err != nil {
		return err
	}
	if h.client, err = keel.New(h.nc); err != nil {
		return err
	}
	b, err := h.provision(ctx, opts)
	if err != nil {
		return err
	}
	if err := h.assemble(ctx, assembly{opts: opts, file: file, env: env, bus: b}); err != nil {
		return err
	}
	if err := h.startWorker(ctx, opts, b); err != nil {
		return err
	}
	if h.servers != nil {
		if err := h.servers.serve(b, h.worker); err != nil {
			return err
		}
	}
	// Last, because answering $SRV.PING.keel says that the host is ready.
	if h.micro, err = startMicro(h.nc, h.worker, opts); err != nil {
		return err
	}
	return b.Flush(ctx)
}

func (h *Host) connect(opts Options) (err error) {
	options := append([]nats.Option{
		nats.Name("keel"), nats.MaxReconnects(-1), nats.ReconnectWait(250 * time.Millisecond),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { h.log.Warn("NATS reports an error", "error", err) }),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) {
			if err != nil {
				h.log.Warn("lost the connection to NATS; reconnecting", "error", err)
			}
		}),
		nats.ReconnectHandler(func(nc *nats.Conn) { h.log.Info("reconnected", "url", nc.ConnectedUrlRedacted()) }),
		nats.NoCallbacksAfterClientClose(),
		nats.ClosedHandler(func(nc *nats.Conn) { h.fail(fmt.Errorf("NATS closed the connection: %w", nc.LastError())) }),
	}, opts.NATSOptions...)

	if opts.NATS != "" {
		if h.nc, err = nats.Connect(opts.NATS, append(options, nats.Token(opts.Token))...); err != nil {
			return fmt.Errorf("connect to NATS: %w", err)
		}
		return nil
	}
	h.server, err = embedded.Start(embedded.Options{
		Dir: opts.Data, Listen: opts.Listen, Token: opts.Token, Sync: opts.Sync, Logger: h.log, OnFailure: h.fail,
	})
	if err == nil {
		h.nc, err = h.server.Connect(options...)
	}
	return err
}

func (h *Host) provision(ctx context.Context, opts Options) (*bus.Bus, error) {
	b, err := bus.New(h.nc)
	if err == nil {
		err = b.Provision(ctx, opts.Replicas)
	}
	if err == nil {
		err = kv.New(b).Provision(ctx, opts.Replicas)
	}
	return b, err
}

func (h *Host) startWorker(ctx context.Context, opts Options, b *bus.Bus) (err error) {
	id := rand.Text()
	if h.server != nil {
		id = "embedded" // The store's lock makes it unique, and a restart replaces its advertisement.
	}
	h.worker, err = agents.StartWorker(ctx, agents.WorkerConfig{
		Bus: b, Catalog: h.catalog, Logger: h.log, ID: id, Host: opts.HostName,
		Agents: opts.has(RoleAgents), Tools: opts.has(RoleTools), Middleware: opts.ToolMiddleware,
	})
	return err
}

func (o Options) has(role Role) bool { return len(o.Roles) == 0 || slices.Contains(o.Roles, role) }

// Client returns a client on the host's connection.
func (h *Host) Client() *keel.Client { return h.client }

// Conn returns the host's NATS connection, which it closes in [Host.Close].
func (h *Host) Conn() *nats.Conn { return h.nc }

// URL returns where other processes can reach the host's NATS server, or "" if
// it opened no port. It holds no credentials.
func (h *Host) URL() string {
	if h.server != nil {
		return h.server.URL()
	}
	return "nats://" + h.nc.ConnectedAddr()
}

// Agents returns the host's agents, sorted by name, as a run would pin them.
func (h *Host) Agents() []events.AgentSpec {
	var specs []events.AgentSpec
	for _, name := range h.catalog.Names() {
		if spec, err := h.catalog.Resolve(name, ""); err == nil {
			specs = append(specs, spec)
		}
	}
	return specs
}

// Failed delivers the reason if the host can do no more work, as after a write
// error in the embedded store. Close it, and start another.
func (h *Host) Failed() <-chan error { return h.failed }

func (h *Host) fail(err error) {
	select {
	case h.failed <- err:
	default:
	}
}

// Close stops the host, and ends its commands and MCP servers. It waits up to a minute for tools that are not
// idempotent; other work goes on at the next start, or in another process.
func (h *Host) Close() error { return h.close() }

func (h *Host) shutDown() error {
	ctx, cancel := context.WithTimeout(context.Background(), drainLimit)
	defer cancel()
	if h.micro != nil {
		h.micro.stop()
	}
	if h.worker != nil {
		h.worker.Stop(ctx)
	}
	if h.servers != nil {
		h.servers.close(ctx)
	}
	if h.shell != nil {
		h.shell.Close()
	}
	if h.nc != nil {
		if h.nc.IsConnected() {
			_ = h.nc.FlushTimeout(time.Second) // Acks that are lost cost only another delivery.
		}
		h.nc.Close()
	}
	if h.server != nil {
		return h.server.Close()
	}
	return nil
}
