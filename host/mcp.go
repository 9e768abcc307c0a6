package host

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/assemble"
	"github.com/keel-agents/keel/internal/bus"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/engine"
	"github.com/keel-agents/keel/internal/tools/mcpclient"
	"github.com/keel-agents/keel/internal/toolset"
	"github.com/keel-agents/keel/tools/mcp"
)

// mcpPatience is how long a start or an add waits for a server. A slower one
// goes on connecting, and its tools appear when it has.
const mcpPatience = 10 * time.Second

var errNoToolsRole = errors.New("MCP servers run in processes with the tools role, and this has none")

// servers is a host's MCP servers, and the requests that change them.
type servers struct {
	manager *mcpclient.Manager
	catalog *engine.Catalog
	worker  atomic.Pointer[engine.Worker]
	// configured is the servers that the config in force has.
	configured map[string]mcp.Config
	subs       []*nats.Subscription
	// publishing keeps an older status from landing on a newer.
	publishing sync.Mutex
}

func newServers(opts Options, env config.Env, catalog *engine.Catalog, toolbox *toolset.Registry) *servers {
	s := &servers{catalog: catalog, configured: map[string]mcp.Config{}}
	s.manager = mcpclient.NewManager(mcpclient.Options{
		Registry: toolbox, Dir: assemble.Absolute(filepath.Dir(opts.Config)), Env: env, Logger: opts.Logger, OnChange: s.publish,
	})
	return s
}

// apply starts, replaces and ends servers as a config says. Those that it leaves
// as they were run on, as do those that were added by request.
func (s *servers) apply(ctx context.Context, a assemble.Assembly) error {
	wanted, started := a.Servers(), false
	for _, name := range slices.Sorted(maps.Keys(wanted)) {
		entry := wanted[name]
		if running, ok := s.configured[name]; ok && reflect.DeepEqual(running, entry) {
			continue
		}
		if err := s.manager.Add(name, entry); err != nil {
			return a.File.At("mcp."+name, err)
		}
		s.configured[name], started = entry, true
	}
	for name := range s.configured {
		if _, ok := wanted[name]; !ok {
			_ = s.manager.Remove(name) // A request may have removed it already.
			delete(s.configured, name)
		}
	}
	if started {
		s.settle(ctx)
	}
	return nil
}

func (s *servers) settle(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, mcpPatience)
	defer cancel()
	s.manager.Wait(ctx)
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

func (s *servers) add(ctx context.Context, name string, config mcp.Config) (events.ServerStatus, error) {
	if err := s.manager.Add(name, config); err != nil {
		return events.ServerStatus{}, err
	}
	s.settle(ctx)
	all := s.manager.Status()
	if i := slices.IndexFunc(all, func(status events.ServerStatus) bool { return status.Name == name }); i >= 0 {
		return all[i], nil
	}
	return events.ServerStatus{}, errors.New("it was removed meanwhile")
}

func (s *servers) remove(name string) error {
	defer s.publish()
	return s.manager.Remove(name)
}

// serve takes the requests of kctl mcp. Every process hears each, so all keep the same servers.
func (s *servers) serve(b *bus.Bus, worker *engine.Worker) error {
	s.worker.Store(worker)
	adds, addErr := b.Serve(bus.MCPSubject("add", ""), func(name string, body []byte) ([]byte, error) {
		var entry config.MCPServer
		dec := json.NewDecoder(bytes.NewReader(body))
		dec.DisallowUnknownFields()
		if err := dec.Decode(&entry); err != nil {
			return nil, fmt.Errorf("expected a JSON object such as {\"command\": \"…\"} or {\"url\": \"…\"}: %w", err)
		}
		status, err := s.add(context.Background(), name, entry.Config())
		if err != nil {
			return nil, err
		}
		return json.Marshal(status)
	})
	removes, removeErr := b.Serve(bus.MCPSubject("remove", ""), func(name string, _ []byte) ([]byte, error) {
		return []byte("{}"), s.remove(name)
	})
	s.subs = []*nats.Subscription{adds, removes}
	return errors.Join(addErr, removeErr)
}

func (s *servers) close() {
	drain(s.subs...)
	s.manager.Close()
}

// AddMCP connects this host to an MCP server, in place of any of its name, and
// says how that went. A server that is down is no error: the host keeps trying it.
func (h *Host) AddMCP(ctx context.Context, name string, config mcp.Config) (events.ServerStatus, error) {
	if h.servers == nil {
		return events.ServerStatus{}, errNoToolsRole
	}
	return h.servers.add(ctx, name, config)
}

// RemoveMCP disconnects this host from an MCP server, and ends its processes.
func (h *Host) RemoveMCP(name string) error {
	if h.servers == nil {
		return errNoToolsRole
	}
	return h.servers.remove(name)
}

// MCPServers says how this host's MCP servers stand, sorted by name.
func (h *Host) MCPServers() []events.ServerStatus {
	if h.servers == nil {
		return nil
	}
	return h.servers.manager.Status()
}

func (h *Host) newServers(context.Context) (*servers, error) {
	return newServers(h.opts, h.inForce.Env, h.catalog, h.toolbox), nil
}
