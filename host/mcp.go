package host

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"maps"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/tools/mcp"
)

// mcpConnectTimeout is how long a start or an add waits for a server. A slower one
// goes on connecting, and its tools appear when it has.
const mcpConnectTimeout = 10 * time.Second

var errNoToolsRole = errors.New("MCP servers run in processes with the tools role, and this has none")

// mcpServers is a host's MCP servers: the config's, as requests have changed them.
type mcpServers struct {
	manager *mcp.Manager
	catalog *agents.Catalog
	store   *kv.Store
	log     *slog.Logger
	worker  atomic.Pointer[agents.Worker]

	mu sync.Mutex
	// configured is the servers that the current config has.
	configured map[string]mcp.Config
	// changes is the stored requests to add or remove a server, which override configured.
	changes map[string]kv.MCPChange
	// recorded counts local writes to changes, so that sync can tell that its read is stale.
	recorded int
	// started is what the manager was last given of both. It lacks what [Host.AddMCP] gave.
	started map[string]mcp.Config

	stopSyncing context.CancelFunc
	syncing     sync.WaitGroup
	// publishing keeps an older status from landing on a newer.
	publishing sync.Mutex
}

// newMCPServers reads the stored changes, and starts nothing.
func (h *Host) newMCPServers(ctx context.Context) (*mcpServers, error) {
	s := &mcpServers{catalog: h.catalog, store: kv.New(h.bus), log: h.log, started: map[string]mcp.Config{}, stopSyncing: func() {}}
	err := s.store.ProvisionMCP(ctx, h.opts.Replicas)
	if err == nil {
		s.changes, err = s.store.MCPChanges(ctx)
	}
	if err != nil {
		return nil, err
	}
	s.manager = mcp.NewManager(mcp.Options{
		Registry: h.tools, Dir: config.Absolute(filepath.Dir(h.opts.Config)), Env: h.current.Env,
		Store: s.store, Logger: h.log, OnChange: s.publish,
	})
	return s, nil
}

// apply starts, replaces and ends servers as a config says. Those that it leaves as they were run on.
func (s *mcpServers) apply(ctx context.Context, a config.Config) error {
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
		s.awaitStart(ctx)
	}
	var err error
	for _, name := range slices.Sorted(maps.Keys(refused)) {
		err = errors.Join(err, a.File.At("mcp."+name, refused[name]))
	}
	return err
}

// reconcile brings the manager in line with the config and the changes, and returns why it
// refuses any of the config's. One from a request is only logged, so that it cannot stop a start.
func (s *mcpServers) reconcile() (startedAny bool, refused map[string]error) {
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

// awaitStart waits for the named servers to start, or for all.
func (s *mcpServers) awaitStart(ctx context.Context, names ...string) {
	ctx, cancel := context.WithTimeout(ctx, mcpConnectTimeout)
	defer cancel()
	s.manager.Wait(ctx, names...)
	s.publish()
}

// publish tells the catalog and the other workers the servers' status.
func (s *mcpServers) publish() {
	s.publishing.Lock()
	defer s.publishing.Unlock()
	s.catalog.SetServers(s.manager.Status())
	if worker := s.worker.Load(); worker != nil {
		_ = worker.Refresh() // If it fails, the worker's own next refresh does it, and reports.
	}
}

func (s *mcpServers) close() {
	s.stopSyncing()
	s.syncing.Wait()
	s.manager.Close()
}

// AddMCP connects this host to an MCP server, replacing any of the same name. It waits up to
// 10 s for the server to start, and returns its status. A server that is down is not an error: the
// host keeps trying it. AddMCP fails if the config is invalid, or the host lacks [RoleTools].
//
// The server lasts until the host closes. [keel.Client.AddMCP] adds one to every host, through restarts.
func (h *Host) AddMCP(ctx context.Context, name string, config mcp.Config) (events.ServerStatus, error) {
	if h.mcp == nil {
		return events.ServerStatus{}, errNoToolsRole
	}
	if err := h.mcp.manager.Add(name, config); err != nil {
		return events.ServerStatus{}, err
	}
	return h.mcp.awaitStatus(ctx, name)
}

// RemoveMCP disconnects this host from an MCP server, and ends its processes.
// It fails if there is none of that name, or the host lacks [RoleTools].
func (h *Host) RemoveMCP(name string) error {
	if h.mcp == nil {
		return errNoToolsRole
	}
	defer h.mcp.publish()
	return h.mcp.manager.Remove(name)
}

// MCPServers returns the status of this host's MCP servers, sorted by name.
// It is nil without [RoleTools].
func (h *Host) MCPServers() []events.ServerStatus {
	if h.mcp == nil {
		return nil
	}
	return h.mcp.manager.Status()
}

const (
	// maxMCPEntry is the most JSON in a request to add a server.
	maxMCPEntry = 64 << 10
	// mcpSyncInterval is how soon a process applies a request that it did not receive.
	mcpSyncInterval = 5 * time.Second
)

// serve takes the requests of kctl mcp. Every process receives each, so all keep the same servers.
func (s *mcpServers) serve(ctx context.Context, b *bus.Bus, worker *agents.Worker) ([]*nats.Subscription, error) {
	s.worker.Store(worker)
	ctx, s.stopSyncing = context.WithCancel(context.WithoutCancel(ctx))
	s.syncing.Go(func() { s.syncLoop(ctx) })
	adds, addErr := b.Requests.Serve(bus.MCPSubject("add", ""), "", func(name string, body []byte) ([]byte, error) {
		if err := s.addStored(ctx, name, body); err != nil {
			return nil, err
		}
		status, err := s.awaitStatus(ctx, name)
		if err != nil {
			return nil, err
		}
		return json.Marshal(status)
	})
	removes, removeErr := b.Requests.Serve(bus.MCPSubject("remove", ""), "", func(name string, _ []byte) ([]byte, error) {
		return []byte("{}"), s.removeStored(ctx, name)
	})
	logins, loginErr := s.serveLogins(ctx, b)
	return append(logins, adds, removes), errors.Join(addErr, removeErr, loginErr)
}

func parseEntry(body []byte) (mcp.Config, error) {
	if len(body) > maxMCPEntry {
		return mcp.Config{}, errors.New("the entry is over the limit of 64 KiB; keep large values in files")
	}
	entry, err := bus.ReadFields[config.MCPServer](body, `{"command": "…"} or {"url": "…"}`)
	return entry.Config(), err
}

// addStored starts a server, and stores it for later starts. One that cannot be stored is ended again.
func (s *mcpServers) addStored(ctx context.Context, name string, body []byte) error {
	entry, err := parseEntry(body)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.manager.Add(name, entry); err != nil {
		return err
	}
	s.started[name] = entry
	change := kv.MCPChange{Name: name, Entry: body, Overrides: s.configHash(name)}
	if err := s.store.SaveMCPChange(ctx, change); err != nil {
		s.reconcile()
		return err
	}
	s.record(change)
	return nil
}

// removeStored ends a server. If the config has it, the removal is stored too.
func (s *mcpServers) removeStored(ctx context.Context, name string) error {
	defer s.publish()
	s.mu.Lock()
	defer s.mu.Unlock()
	_, wasStarted := s.started[name]
	change := kv.MCPChange{Name: name, Overrides: s.configHash(name)}
	var err error
	if change.Overrides != "" {
		err = s.store.SaveMCPChange(ctx, change)
	} else if wasStarted {
		err = s.store.RemoveMCPChange(ctx, name)
	}
	if err != nil {
		return err
	}
	s.record(change)
	delete(s.started, name)
	err = s.manager.Remove(name)
	if !wasStarted {
		return err
	}
	return nil // One that was refused at the start is not the manager's.
}

func (s *mcpServers) record(change kv.MCPChange) {
	s.changes[change.Name] = change
	s.recorded++
}

// configHash tells one version of the config's entry from another. It is "" if there is none.
func (s *mcpServers) configHash(name string) string {
	entry, ok := s.configured[name]
	if !ok {
		return ""
	}
	encoded, _ := json.Marshal(entry) // It has only strings, numbers and booleans.
	return naming.Digest(string(encoded))
}

// superseded reports whether the config's entry was written or edited after a change, and so wins.
func (s *mcpServers) superseded(change kv.MCPChange) bool {
	hash := s.configHash(change.Name)
	return hash != "" && hash != change.Overrides
}

func (s *mcpServers) syncLoop(ctx context.Context) {
	for {
		if err := bus.Pause(ctx, mcpSyncInterval); err != nil {
			return
		}
		s.manager.SyncLogins(ctx)
		err := s.sync(ctx)
		if err != nil && ctx.Err() == nil {
			s.log.Debug("cannot read the added MCP servers, and will try again", "error", err)
		}
	}
}

// sync applies the stored changes, and drops those that the config has superseded,
// which would otherwise come back when its entry goes.
func (s *mcpServers) sync(ctx context.Context) error {
	s.mu.Lock()
	before := s.recorded
	s.mu.Unlock()
	changes, err := s.store.MCPChanges(ctx)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.recorded != before {
		return nil // A request came meanwhile, so they may be stale.
	}
	s.changes = changes
	s.reconcile()
	for name, change := range changes {
		if s.superseded(change) {
			err = errors.Join(err, s.store.RemoveMCPChange(ctx, name))
		}
	}
	return err
}

// awaitStatus waits for a server that was just added.
func (s *mcpServers) awaitStatus(ctx context.Context, name string) (events.ServerStatus, error) {
	s.awaitStart(ctx, name)
	for _, status := range s.manager.Status() {
		if status.Name == name {
			return status, nil
		}
	}
	return events.ServerStatus{}, errors.New("it was removed meanwhile")
}
