// Package mcp keeps the tools of Model Context Protocol servers in a registry,
// as the servers start, change their tools, crash and come back.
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
	"github.com/keel-agents/keel/tools"
)

// ErrUnknownServer means that no server has a name.
var ErrUnknownServer = errors.New("no such MCP server")

// Options configures a [Manager].
type Options struct {
	// Registry gets the tools of each server that is up.
	Registry *tools.Registry
	// Dir is where stdio servers start.
	Dir string
	// Env is the variables that a [Config] may name. Servers do not inherit them.
	Env map[string]string
	// Logger is silent by default. What servers print is logged at the debug level.
	Logger *slog.Logger
	// OnChange is called after tools or states change, perhaps once for several
	// changes. Calls come one at a time, and may use any method but Close.
	OnChange func()
}

// Manager keeps servers connected. It is safe for concurrent use.
type Manager struct {
	opts     Options
	patience patience
	life     context.Context
	end      context.CancelFunc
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
	m := &Manager{opts: opts, patience: usualPatience(), servers: map[string]*server{}, changed: make(chan struct{})}
	m.life, m.end = context.WithCancel(context.Background())
	if first := m.changed; opts.OnChange != nil {
		m.running.Go(func() { m.relayChanges(first) })
	}
	return m
}

// Check says why [Manager.Add] would refuse a config, and starts nothing.
func (m *Manager) Check(name string, config Config) error {
	if _, err := newServer(m, name, config); err != nil {
		return fmt.Errorf("the MCP server %q: %w", name, err)
	}
	return nil
}

// Add checks a config and returns at once; the server connects in the background.
// It replaces any server of that name.
func (m *Manager) Add(name string, config Config) error {
	s, err := newServer(m, name, config)
	if err != nil {
		return fmt.Errorf("the MCP server %q: %w", name, err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.life.Err() != nil {
		return errors.New("the MCP manager is closed")
	}
	for _, other := range m.servers {
		if other.name != name && other.prefix == s.prefix {
			return fmt.Errorf("the MCP servers %q and %q would both name their tools %s…; rename one", other.name, name, s.prefix)
		}
	}
	old := m.servers[name]
	if old != nil {
		old.retire()
	}
	m.servers[name] = s
	s.life, s.end = context.WithCancel(m.life)
	m.running.Go(func() {
		defer close(s.done)
		if old != nil {
			<-old.done // It may hold a port or a lock that the new one needs.
		}
		s.run()
	})
	m.announce()
	return nil
}

// Remove takes a server's tools away, and returns once its processes have gone.
// The error wraps [ErrUnknownServer].
func (m *Manager) Remove(name string) error {
	m.mu.Lock()
	s := m.servers[name]
	if s == nil {
		m.mu.Unlock()
		return fmt.Errorf("%w: %q", ErrUnknownServer, name)
	}
	s.retire()
	m.announce()
	m.mu.Unlock()
	<-s.done
	return nil
}

// Wait returns when none of the named servers is starting, or with no names none at all, or when ctx ends.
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
	m.end()
	for _, s := range m.servers {
		s.retire()
	}
	m.announce()
	m.mu.Unlock()
	m.running.Wait()
}

// announce needs the lock.
func (m *Manager) announce() {
	close(m.changed)
	m.changed = make(chan struct{})
}

// await returns when done, which is called with the lock, is true, or when ctx ends.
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
		closed := m.life.Err() != nil
		m.mu.Unlock()
		if closed {
			return
		}
		m.opts.OnChange()
	}
}
