package host

import (
	"context"
	"encoding/json"
	"errors"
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

const (
	// maxMCPEntry is the most JSON in a request to add a server.
	maxMCPEntry = 64 << 10
	// syncServersEvery is how soon a process takes up a request that it did not hear.
	syncServersEvery = 5 * time.Second
)

// serve takes the requests of kctl mcp. Every process hears each, so all keep the same servers.
func (s *servers) serve(ctx context.Context, b *bus.Bus, worker *agents.Worker) ([]*nats.Subscription, error) {
	s.worker.Store(worker)
	ctx, s.stopSyncing = context.WithCancel(context.WithoutCancel(ctx))
	s.syncing.Go(func() { s.keepSyncing(ctx) })
	adds, addErr := b.Serve(bus.MCPSubject("add", ""), func(name string, body []byte) ([]byte, error) {
		if err := s.addForGood(ctx, name, body); err != nil {
			return nil, err
		}
		status, err := s.settledStatus(ctx, name)
		if err != nil {
			return nil, err
		}
		return json.Marshal(status)
	})
	removes, removeErr := b.Serve(bus.MCPSubject("remove", ""), func(name string, _ []byte) ([]byte, error) {
		return []byte("{}"), s.removeForGood(ctx, name)
	})
	return []*nats.Subscription{adds, removes}, errors.Join(addErr, removeErr)
}

func parseEntry(body []byte) (mcp.Config, error) {
	if len(body) > maxMCPEntry {
		return mcp.Config{}, errors.New("the entry is over the limit of 64 KiB; keep large values in files")
	}
	entry, err := bus.ReadFields[config.MCPServer](body, `{"command": "…"} or {"url": "…"}`)
	return entry.Config(), err
}

// addForGood starts a server, and stores it for later starts. One that cannot be stored is ended again.
func (s *servers) addForGood(ctx context.Context, name string, body []byte) error {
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

// removeForGood ends a server. If the config has it, the removal is stored too.
func (s *servers) removeForGood(ctx context.Context, name string) error {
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
	if err := s.manager.Remove(name); !wasStarted {
		return err
	}
	return nil // One that was refused at the start is not the manager's.
}

func (s *servers) record(change kv.MCPChange) {
	s.changes[change.Name] = change
	s.recorded++
}

// configHash tells one version of the config's entry from another. It is "" if there is none.
func (s *servers) configHash(name string) string {
	entry, ok := s.configured[name]
	if !ok {
		return ""
	}
	encoded, _ := json.Marshal(entry) // It has only strings, numbers and booleans.
	return naming.Digest(string(encoded))
}

// superseded reports whether the config's entry was written or edited after a change, and so wins.
func (s *servers) superseded(change kv.MCPChange) bool {
	hash := s.configHash(change.Name)
	return hash != "" && hash != change.Overrides
}

func (s *servers) keepSyncing(ctx context.Context) {
	for bus.Pause(ctx, syncServersEvery) == nil {
		if err := s.sync(ctx); err != nil && ctx.Err() == nil {
			s.log.Debug("cannot read the added MCP servers, and will try again", "error", err)
		}
	}
}

// sync takes up the stored changes, and drops those that the config has superseded,
// which would otherwise come back when its entry goes.
func (s *servers) sync(ctx context.Context) error {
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

// settledStatus waits for a server that was just added.
func (s *servers) settledStatus(ctx context.Context, name string) (events.ServerStatus, error) {
	s.settle(ctx, name)
	for _, status := range s.manager.Status() {
		if status.Name == name {
			return status, nil
		}
	}
	return events.ServerStatus{}, errors.New("it was removed meanwhile")
}
