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
	"github.com/keel-agents/keel/tools"
)

const minBackoff, maxBackoff = 100 * time.Millisecond, 30 * time.Second

// server is one configured server, over all its connections.
type server struct {
	settings
	manager      *Manager
	name, prefix string
	redactor     *strings.Replacer
	log          *slog.Logger
	// auth is nil for a command, and for a server whose config has its Authorization header.
	auth *authorizer

	ctx    context.Context
	cancel context.CancelFunc
	done   chan struct{}
	// retry cuts the backoff short.
	retry chan struct{}

	// The manager's lock guards the rest.
	status events.ServerStatus
	// connection is nil unless the server is up.
	connection *connection
	registered []*tool
	// loginChanged says that the latest attempt to connect began with another login, so its outcome does not count.
	loginChanged bool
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
	if s.url != nil && !s.hasStaticAuthorization() {
		s.auth = newAuthorizer(s)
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
		s.manager.mu.Lock()
		s.loginChanged = false
		s.manager.mu.Unlock()
		s.auth.loadLogin(s.ctx)
		conn, err := s.connect(strategies)
		if err != nil {
			s.markDown(err)
		} else {
			began := time.Now()
			conn.fail(s.serve(conn))
			lasted := time.Since(began) > maxBackoff
			if errors.Is(context.Cause(conn.ctx), errLoginChanged) {
				s.markRenewing(errLoginChanged)
				s.release(conn)
				pause = minBackoff
				continue
			}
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

// reconnect begins a new session at once, since a server may tie a session and its tools to the login.
func (s *server) reconnect() {
	s.update(func() {
		if s.connection != nil {
			s.connection.fail(errLoginChanged)
		}
		s.status.State, s.loginChanged = events.ServerStarting, true
	})
	s.retryNow()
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
		if s.loginChanged {
			conn.fail(errLoginChanged)
			return
		}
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
	s.manager.mu.Lock()
	unchanged := s.status.State == events.ServerDown && s.status.Error == reason
	s.manager.mu.Unlock()
	if unchanged {
		return
	}
	s.update(func() {
		if s.loginChanged {
			return
		}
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

func (s *server) redact(words string) string { return text.Line(s.hideSecrets(words), 500) }

// hideTokens keeps access tokens out of a run's log, should a tool echo its request.
func (s *server) hideTokens(r tools.Result, err error) (tools.Result, error) {
	if err != nil {
		return r, errors.New(s.auth.redact(err.Error()))
	}
	r.Output = s.auth.redact(r.Output)
	return r, nil
}

func (s *server) hideSecrets(words string) string { return s.redactor.Replace(s.auth.redact(words)) }
