package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/tools"
)

// ErrUnknownServer is wrapped in the error of [Manager.Remove] if no server has the name.
var ErrUnknownServer = errors.New("no such MCP server")

// Options configures a [Manager].
type Options struct {
	// Registry gets the tools of each server that is up. By default it is a private one.
	Registry *tools.Registry
	// Dir is where stdio servers start.
	Dir string
	// Env is the variables that a [Config] may name. Servers do not inherit them.
	Env map[string]string
	// Store keeps browser logins, which all the managers on it share. Without it there are none.
	Store *kv.Store
	// Logger is silent by default. What servers print is logged at the debug level.
	Logger *slog.Logger
	// OnChange is called after tools or states change, perhaps once for several
	// changes. Calls come one at a time, and may use any method but Close.
	OnChange func()
}

// Manager keeps servers connected. It is safe for concurrent use.
type Manager struct {
	opts     Options
	timeouts timeouts
	ctx      context.Context
	cancel   context.CancelFunc
	running  sync.WaitGroup

	// mu also guards what changes in each server.
	mu      sync.Mutex
	servers map[string]*server
	// changed is closed and replaced at each change.
	changed chan struct{}
}

// NewManager returns a manager with no servers. It must be closed.
func NewManager(opts Options) *Manager {
	opts.Logger = cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	opts.Registry = cmp.Or(opts.Registry, &tools.Registry{})
	m := &Manager{opts: opts, timeouts: defaultTimeouts(), servers: map[string]*server{}, changed: make(chan struct{})}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	if opts.OnChange != nil {
		first := m.changed
		m.running.Go(func() { m.relayChanges(first) })
	}
	return m
}

// Check returns the error for which [Manager.Add] would refuse a name or a config. It starts nothing, and
// does not compare the name with those of other servers.
func (m *Manager) Check(name string, config Config) error {
	if _, err := newServer(m, name, config); err != nil {
		return fmt.Errorf("the MCP server %q: %w", name, err)
	}
	return nil
}

// Add adds a server, or replaces the one of that name, and returns at once. The server connects in the
// background, and reconnects with backoff until it is removed. Its tools are named <server>__<tool>.
//
// Add fails if the config is invalid, if the tools would have another server's prefix, or if the manager is
// closed. A failure to connect shows only in [Manager.Status].
func (m *Manager) Add(name string, config Config) error {
	s, err := newServer(m, name, config)
	if err != nil {
		return fmt.Errorf("the MCP server %q: %w", name, err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ctx.Err() != nil {
		return errors.New("the MCP manager is closed")
	}
	for _, other := range m.servers {
		if other.name != name && other.prefix == s.prefix {
			return fmt.Errorf("the MCP servers %q and %q would both name their tools %s…; rename one", other.name, name, s.prefix)
		}
	}
	old := m.servers[name]
	if old != nil {
		old.remove()
	}
	m.servers[name] = s
	s.ctx, s.cancel = context.WithCancel(m.ctx)
	m.running.Go(func() {
		defer close(s.done)
		if old != nil {
			<-old.done // It may hold a port or a lock that the new one needs.
		}
		s.run()
		s.auth.awaitRenewal()
	})
	m.notify()
	return nil
}

// Remove unregisters a server's tools, and returns once its processes have gone. It fails only with
// [ErrUnknownServer].
func (m *Manager) Remove(name string) error {
	m.mu.Lock()
	s := m.servers[name]
	if s == nil {
		m.mu.Unlock()
		return fmt.Errorf("%w: %q", ErrUnknownServer, name)
	}
	s.remove()
	m.notify()
	m.mu.Unlock()
	<-s.done
	return nil
}

// Wait blocks until each named server has finished its first attempt to connect, or until ctx ends. With no
// names it waits for every server.
func (m *Manager) Wait(ctx context.Context, names ...string) {
	m.await(ctx, func() bool {
		for _, s := range m.servers {
			if s.status.State == events.ServerStarting && (len(names) == 0 || slices.Contains(names, s.name)) {
				return false
			}
		}
		return true
	})
}

// Status describes the servers, sorted by name.
func (m *Manager) Status() []events.ServerStatus {
	m.mu.Lock()
	defer m.mu.Unlock()
	all := make([]events.ServerStatus, 0, len(m.servers))
	for _, name := range slices.Sorted(maps.Keys(m.servers)) {
		status := m.servers[name].status
		status.Tools = slices.Clone(status.Tools)
		all = append(all, status)
	}
	return all
}

// Close removes every server, and returns once their processes have gone. It
// does not call OnChange.
func (m *Manager) Close() {
	m.mu.Lock()
	m.cancel()
	for _, s := range m.servers {
		s.remove()
	}
	m.notify()
	m.mu.Unlock()
	m.running.Wait()
}

// notify wakes all who wait for a change. The caller holds the lock.
func (m *Manager) notify() {
	close(m.changed)
	m.changed = make(chan struct{})
}

// await blocks until done reports true, or ctx ends. It calls done with the lock held.
func (m *Manager) await(ctx context.Context, done func() bool) {
	for {
		m.mu.Lock()
		finished, changed := done(), m.changed
		m.mu.Unlock()
		if finished {
			return
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

func (m *Manager) relayChanges(changed <-chan struct{}) {
	for {
		<-changed
		m.mu.Lock()
		changed = m.changed
		closed := m.ctx.Err() != nil
		m.mu.Unlock()
		if closed {
			return
		}
		m.opts.OnChange()
	}
}
