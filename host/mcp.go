package host

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/tools/mcp"
)

// mcpPatience is how long a start or an add waits for a server. A slower one
// goes on connecting, and its tools appear when it has.
const mcpPatience = 10 * time.Second

var errNoToolsRole = errors.New("MCP servers run in processes with the tools role, and this has none")

// servers is a host's MCP servers: the config's, as requests have changed them.
type servers struct {
	manager *mcp.Manager
	catalog *agents.Catalog
	store   *kv.Store
	log     *slog.Logger
	worker  atomic.Pointer[agents.Worker]

	mu sync.Mutex
	// configured is the servers that the config in force has.
	configured map[string]mcp.Config
	changes    map[string]kv.MCPChange
	// recorded counts the requests that have changed changes.
	recorded int
	// started is what the manager was last given of both. It lacks what [Host.AddMCP] gave.
	started map[string]mcp.Config

	stopSyncing context.CancelFunc
	syncing     sync.WaitGroup
	// publishing keeps an older status from landing on a newer.
	publishing sync.Mutex
}

// newServers reads the stored changes, and starts nothing.
func (h *Host) newServers(ctx context.Context) (*servers, error) {
	s := &servers{catalog: h.catalog, store: kv.New(h.bus), log: h.log, started: map[string]mcp.Config{}, stopSyncing: func() {}}
	err := s.store.ProvisionMCP(ctx, h.opts.Replicas)
	if err == nil {
		s.changes, err = s.store.MCPChanges(ctx)
	}
	if err != nil {
		return nil, err
	}
	s.manager = mcp.NewManager(mcp.Options{
		Registry: h.toolbox, Dir: config.Absolute(filepath.Dir(h.opts.Config)), Env: h.inForce.Env, Logger: h.log, OnChange: s.publish,
	})
	return s, nil
}

// apply starts, replaces and ends servers as a config says. Those that it leaves as they were run on.
func (s *servers) apply(ctx context.Context, a config.Assembly) error {
	s.mu.Lock()
	before := s.configured
	s.configured = a.Servers()
	for name, change := range s.changes {
		_, was := before[name]
		_, is := s.configured[name]
		switch removed := len(change.Entry) == 0; {
		case removed && was && !is:
			_ = s.store.RemoveMCPChange(ctx, name) // If it stays, the warning below explains it.
		case removed && is && !was && !s.superseded(change):
			s.log.Warn("kctl mcp remove has turned off a server of the config; edit its entry to turn it on", "server", name)
		}
	}
	startedAny, refused := s.reconcile()
	s.mu.Unlock()
	if startedAny {
		s.settle(ctx)
	}
	var err error
	for _, name := range slices.Sorted(maps.Keys(refused)) {
		err = errors.Join(err, a.File.At("mcp."+name, refused[name]))
	}
	return err
}

// reconcile brings the manager in line with the config and the changes, and returns why it
// refuses any of the config's. One from a request is only logged, so that it cannot stop a start.
func (s *servers) reconcile() (startedAny bool, refused map[string]error) {
	configured, requested := maps.Clone(s.configured), map[string]mcp.Config{}
	for name, change := range s.changes {
		if s.superseded(change) {
			continue
		}
		delete(configured, name)
		if len(change.Entry) > 0 {
			requested[name], _ = parseEntry(change.Entry) // It was parsed before it was stored.
		}
	}
	for name := range s.started {
		_, inConfig := configured[name]
		if _, inRequests := requested[name]; !inConfig && !inRequests {
			_ = s.manager.Remove(name) // Go may have removed it already.
			delete(s.started, name)
		}
	}
	start := func(wanted map[string]mcp.Config) map[string]error {
		failures := map[string]error{}
		for _, name := range slices.Sorted(maps.Keys(wanted)) {
			if entry, ok := s.started[name]; ok && reflect.DeepEqual(entry, wanted[name]) {
				continue
			}
			s.started[name], startedAny = wanted[name], true
			if err := s.manager.Add(name, wanted[name]); err != nil {
				failures[name] = err
			}
		}
		return failures
	}
	refused = start(configured)
	for name := range refused {
		delete(s.started, name) // So that the next reload tries it, and reports it, again.
	}
	for _, err := range start(requested) {
		s.log.Error("a server that kctl mcp added cannot start; add it again, or remove it", "error", err)
	}
	return startedAny, refused
}

// settle waits for the named servers to start, or for all.
func (s *servers) settle(ctx context.Context, names ...string) {
	ctx, cancel := context.WithTimeout(ctx, mcpPatience)
	defer cancel()
	s.manager.Wait(ctx, names...)
	s.publish()
}

// publish tells the catalog and the other workers how the servers stand.
func (s *servers) publish() {
	s.publishing.Lock()
	defer s.publishing.Unlock()
	s.catalog.SetServers(s.manager.Status())
	if worker := s.worker.Load(); worker != nil {
		_ = worker.Refresh() // If it fails, the worker's own next refresh does it, and reports.
	}
}

func (s *servers) close() {
	s.stopSyncing()
	s.syncing.Wait()
	s.manager.Close()
}

// AddMCP connects this host to an MCP server, in place of any of its name, and
// says how that went. A server that is down is no error: the host keeps trying it.
// It lasts until the host closes; the client's AddMCP is stored, and for every host.
func (h *Host) AddMCP(ctx context.Context, name string, config mcp.Config) (events.ServerStatus, error) {
	if h.servers == nil {
		return events.ServerStatus{}, errNoToolsRole
	}
	if err := h.servers.manager.Add(name, config); err != nil {
		return events.ServerStatus{}, err
	}
	return h.servers.settledStatus(ctx, name)
}

// RemoveMCP disconnects this host from an MCP server, and ends its processes.
func (h *Host) RemoveMCP(name string) error {
	if h.servers == nil {
		return errNoToolsRole
	}
	defer h.servers.publish()
	return h.servers.manager.Remove(name)
}

// MCPServers says how this host's MCP servers stand, sorted by name.
func (h *Host) MCPServers() []events.ServerStatus {
	if h.servers == nil {
		return nil
	}
	return h.servers.manager.Status()
}
