package mcp

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

const (
	firstRetry, slowestRetry = 100 * time.Millisecond, 30 * time.Second
	// relistPause spares a server that announces changes without end.
	relistPause = 100 * time.Millisecond
)

// server is one configured server, over all its connections.
type server struct {
	settings
	manager      *Manager
	name, prefix string
	redactor     *strings.Replacer
	log          *slog.Logger

	life context.Context
	end  context.CancelFunc
	done chan struct{}

	// The manager's lock guards the rest. Only run writes status, so it may read it without.
	status events.ServerStatus
	// link is nil unless the server is up.
	link       *link
	registered []*tool
}

func newServer(m *Manager, name string, config Config) (*server, error) {
	prefix, err := toolPrefix(name)
	if err != nil {
		return nil, err
	}
	settings, err := settingsOf(config, m.opts.Env)
	if err != nil {
		return nil, err
	}
	s := &server{
		settings: settings, manager: m, name: name, prefix: prefix,
		redactor: settings.redactor(m.opts.Env), log: m.opts.Logger.With("mcp", name), done: make(chan struct{}),
		status: events.ServerStatus{Name: name, State: events.ServerStarting, Transport: settings.transports[0], Prefix: prefix},
	}
	if s.disabled {
		s.status.State = events.ServerDisabled
	}
	return s, nil
}

// run keeps the server connected for as long as it is wanted.
func (s *server) run() {
	ways := s.ways()
	for pause := firstRetry; !s.disabled && s.life.Err() == nil; pause = min(2*pause, slowestRetry) {
		l, err := s.connect(ways)
		if err != nil {
			s.wentDown(err)
		} else {
			began := time.Now()
			l.fail(s.serve(l))
			s.wentDown(l.reason())
			l.close()
			// A server that crashes soon after each start keeps backing off.
			if time.Since(began) > slowestRetry {
				pause = firstRetry
			}
		}
		_ = bus.Pause(s.life, pause) // The loop's condition sees its end.
	}
}

// serve keeps the registry in step with a connection, until that is lost.
func (s *server) serve(l *link) error {
	for listed := false; ; {
		offered, err := l.listTools(s.manager.patience.start)
		switch {
		case err == nil:
			s.cameUp(l, offered)
			listed = true
		case !listed:
			return fmt.Errorf("list its tools: %w", err)
		case l.life.Err() == nil:
			s.log.Warn("keeping an MCP server's old tools, since it did not list the new ones", "error", s.describe(err))
		}
		select {
		case <-l.toolsChanged:
		case <-l.life.Done():
		}
		if err := bus.Pause(l.life, relistPause); err != nil {
			return err
		}
	}
}

// update changes the server under the manager's lock, unless it has been retired.
func (s *server) update(change func()) {
	s.manager.mu.Lock()
	defer s.manager.mu.Unlock()
	if s.life.Err() == nil {
		change()
		s.manager.announce()
	}
}

func (s *server) cameUp(l *link, offered []*sdk.Tool) {
	next := s.adopt(offered)
	s.update(func() {
		s.register(next)
		s.link, s.status.State, s.status.Transport, s.status.Tools = l, events.ServerUp, l.transport, nil
		for _, t := range s.registered {
			s.status.Tools = append(s.status.Tools, t.spec.Name)
		}
		slices.Sort(s.status.Tools)
	})
}

func (s *server) wentDown(err error) {
	reason := s.describe(err)
	if s.status.State == events.ServerDown && s.status.Error == reason {
		return
	}
	s.update(func() {
		s.log.Warn("an MCP server is down", "error", reason)
		if s.status.State == events.ServerUp {
			s.status.Restarts++
		}
		s.register(nil)
		s.link, s.status.State, s.status.Error = nil, events.ServerDown, reason
	})
}

// retire needs the manager's lock.
func (s *server) retire() {
	s.end()
	s.register(nil)
	delete(s.manager.servers, s.name)
}

// register makes next the server's tools. One that stays is never missing in
// between, and a tool from elsewhere is neither replaced nor removed.
func (s *server) register(next []*tool) {
	registry := s.manager.opts.Registry
	foreign := func(name string) bool {
		held, taken := registry.Get(name)
		ours, _ := held.(*tool)
		return taken && (ours == nil || ours.origin != s)
	}
	var added []*tool
	kept := map[string]bool{}
	for _, t := range next {
		if foreign(t.spec.Name) {
			s.log.Warn("skipping an MCP tool, since another tool has its name", "tool", t.spec.Name)
		} else if err := registry.Add(t); err != nil {
			s.log.Warn("skipping an MCP tool", "error", s.describe(err))
		} else {
			added, kept[t.spec.Name] = append(added, t), true
		}
	}
	for _, t := range s.registered {
		if !kept[t.spec.Name] && !foreign(t.spec.Name) {
			registry.Remove(t.spec.Name)
		}
	}
	s.registered = added
}

// describe makes an error fit to show.
func (s *server) describe(err error) string { return s.safe(err.Error()) }

func (s *server) safe(words string) string { return text.Line(s.redactor.Replace(words), 500) }
