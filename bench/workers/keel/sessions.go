package main

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/tools/service"
)

const echoSubject = "bench.echo"

// session is a named session, and how many turns it has taken.
type session struct {
	name  string
	turns int
}

// sessions makes each run a turn of a named session. No session has two turns under way.
type sessions struct {
	worker *worker
	// length is how many turns a session takes before a new one replaces it.
	length int

	mu   sync.Mutex
	idle []session
}

// turn is a [work.Run]. Its prompt's tag is the number of the turn, which the model checks against the history.
func (s *sessions) turn(ctx context.Context, id string) (string, error) {
	current := s.take(id)
	current.turns++
	text := s.worker.tagged(turnTag(current.turns))
	answer, err := s.worker.askFor(ctx, keel.Prompt{ID: id, Session: current.name, Text: text})
	if current.turns < s.length {
		s.release(current)
	}
	return answer, err
}

func turnTag(turn int) string { return fmt.Sprintf("turn%d", turn) }

// take returns the session that has been idle longest, or else a new one of the given name.
func (s *sessions) take(name string) session {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.idle) == 0 {
		return session{name: name}
	}
	oldest := s.idle[0]
	s.idle = s.idle[1:]
	return oldest
}

func (s *sessions) release(idle session) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.idle = append(s.idle, idle)
}

// serveEcho replaces the tool with a NATS service, which connects over TCP as another program
// would. Its connection lasts as long as the process.
func (w *worker) serveEcho(spec events.ToolSpec) error {
	nc, err := nats.Connect(w.host.URL(), nats.Token(w.host.Token()), nats.NoReconnect())
	if err != nil {
		return err
	}
	_, err = nc.Subscribe(echoSubject, func(request *nats.Msg) {
		// After an error here the model gets a wrong result, which fails the sample.
		var in echoArguments
		_ = json.Unmarshal(request.Data, &in)
		_ = request.Respond([]byte(w.shape.Echo(in.Text)))
	})
	if err != nil {
		return err
	}
	if err := nc.Flush(); err != nil {
		return err
	}
	tool, err := service.New(spec, w.host.Conn(), echoSubject)
	if err != nil {
		return err
	}
	return w.host.Tools().Add(tool)
}
