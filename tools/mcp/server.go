package mcp

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

const minBackoff, maxBackoff = 100 * time.Millisecond, 30 * time.Second

// server is one configured server, over all its connections.
type server struct {
	settings
	manager      *Manager
	name, prefix string
	redactor     *strings.Replacer
	log          *slog.Logger

	ctx    context.Context
	cancel context.CancelFunc
	done   chan struct{}
	// retry cuts the backoff short.
	retry chan struct{}

	// The manager's lock guards the rest. Only run writes status, so it may read it without.
	status events.ServerStatus
	// connection is nil unless the server is up.
	connection *connection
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
		redactor: settings.redactor(m.opts.Env), log: m.opts.Logger.With("mcp", name), done: make(chan struct{}), retry: make(chan struct{}, 1),
		status: events.ServerStatus{Name: name, State: events.ServerStarting, Transport: settings.transports[0], Prefix: prefix},
	}
	if s.disabled {
		s.status.State = events.ServerDisabled
	}
	return s, nil
}

// run keeps the server connected for as long as it is wanted.
func (s *server) run() {
	strategies := s.strategies()
	pause, renewed := minBackoff, false
	for !s.disabled && s.ctx.Err() == nil {
		conn, err := s.connect(strategies)
		if err != nil {
			s.markDown(err)
		} else {
			began := time.Now()
			conn.fail(s.serve(conn))
			lasted := time.Since(began) > maxBackoff
			// A forgotten session is routine, so its tools stay on offer, unless the last new one did not help.
			if errors.Is(context.Cause(conn.ctx), errSessionLost) && (!renewed || lasted || conn.worked.Load()) {
				s.markRenewing(conn.reason())
				s.release(conn)
				pause, renewed = minBackoff, true
				continue
			}
			s.markDown(conn.reason())
			s.release(conn)
			// A server that crashes soon after each start, having served no call, keeps backing off.
			if lasted || conn.worked.Load() {
				pause = minBackoff
			}
		}
		select {
		case <-time.After(pause):
		case <-s.retry:
		case <-s.ctx.Done():
		}
		pause = min(2*pause, maxBackoff)
	}
}

// retryNow ends the wait before the next attempt to connect.
func (s *server) retryNow() {
	select {
	case s.retry <- struct{}{}:
	default:
	}
}

// release closes a connection that has ended. The next one does not wait for a remote server's open calls.
func (s *server) release(conn *connection) {
	if conn.transport == transportStdio || s.ctx.Err() != nil {
		conn.close()
		return
	}
	s.manager.running.Go(conn.close)
}

// update changes the server under the manager's lock, unless it has been removed.
func (s *server) update(change func()) {
	s.manager.mu.Lock()
	defer s.manager.mu.Unlock()
	if s.ctx.Err() == nil {
		change()
		s.manager.notify()
	}
}

func (s *server) markUp(conn *connection, offered []*sdk.Tool) {
	next := s.newTools(offered)
	s.update(func() {
		s.register(next)
		s.connection, s.status.State, s.status.Transport, s.status.Tools = conn, events.ServerUp, conn.transport, nil
		for _, t := range s.registered {
			s.status.Tools = append(s.status.Tools, t.spec.Name)
		}
		slices.Sort(s.status.Tools)
	})
}

func (s *server) markRenewing(err error) {
	s.update(func() {
		s.log.Info("beginning a new session with an MCP server", "reason", s.describe(err))
		if s.connection != nil {
			s.status.Restarts++
		}
		s.connection = nil
	})
}

func (s *server) markDown(err error) {
	reason := s.describe(err)
	if s.status.State == events.ServerDown && s.status.Error == reason {
		return
	}
	s.update(func() {
		s.log.Warn("an MCP server is down", "error", reason)
		if s.connection != nil {
			s.status.Restarts++
		}
		s.register(nil)
		s.connection, s.status.State, s.status.Error = nil, events.ServerDown, reason
	})
}

// remove stops the server, and unregisters it and its tools. The caller holds the manager's lock.
func (s *server) remove() {
	s.cancel()
	s.register(nil)
	delete(s.manager.servers, s.name)
}

// register replaces the server's tools with next. A tool that stays is never missing in between, and one of
// the same name from elsewhere is neither replaced nor removed. The caller holds the manager's lock.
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
			continue
		}
		if err := registry.Add(t); err != nil {
			s.log.Warn("skipping an MCP tool", "error", s.describe(err))
			continue
		}
		added, kept[t.spec.Name] = append(added, t), true
	}
	for _, t := range s.registered {
		if !kept[t.spec.Name] && !foreign(t.spec.Name) {
			registry.Remove(t.spec.Name)
		}
	}
	s.registered = added
}

// describe returns an error's text on one line, with secrets redacted.
func (s *server) describe(err error) string { return s.redact(err.Error()) }

func (s *server) redact(words string) string { return text.Line(s.redactor.Replace(words), 500) }
