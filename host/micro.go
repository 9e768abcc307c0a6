package host

import (
	"context"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"sync"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/bus"
	"github.com/keel-agents/keel/internal/engine"
	"github.com/keel-agents/keel/internal/text"
)

// microService is the host as NATS discovers it, and its direct model calls.
type microService struct {
	micro.Service
	worker *engine.Worker
	life   context.Context
	end    context.CancelFunc

	mu    sync.Mutex // Orders a new call against stop.
	calls sync.WaitGroup
}

func startMicro(nc *nats.Conn, worker *engine.Worker, opts Options, about map[string]string) (*microService, error) {
	s := &microService{worker: worker}
	s.life, s.end = context.WithCancel(context.Background())
	config := micro.Config{Name: "keel", Version: keel.Version, Description: "A durable agent runtime", Metadata: about}
	if opts.has(RoleAgents) {
		config.Endpoint = &micro.EndpointConfig{Subject: bus.ModelCallSubject, Handler: micro.HandlerFunc(s.onModelCall)}
	}
	var err error
	if s.Service, err = micro.AddService(nc, config); err != nil {
		s.end()
		return nil, fmt.Errorf("start the keel service: %w", err)
	}
	return s, nil
}

func (s *microService) onModelCall(req micro.Request) {
	var call keel.ModelCall
	if json.Unmarshal(req.Data(), &call) != nil || call.Text == "" {
		_ = req.Error("400", `expected {"text": "…"}, and optionally "model" and "system"`, nil)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.life.Err() != nil {
		return
	}
	s.calls.Go(func() {
		response, err := s.worker.Generate(s.life, call.Model, call.System, call.Text)
		if err == nil {
			err = req.RespondJSON(response)
		}
		if err != nil {
			_ = req.Error("502", text.Line(err.Error(), 2000), nil)
		}
	})
}

func (s *microService) stop() {
	_ = s.Stop() // It fails only if the connection is gone.
	s.mu.Lock()
	s.end()
	s.mu.Unlock()
	s.calls.Wait()
}

// about is what kctl doctor, or any NATS tool, learns of the host.
func (h *Host) about() map[string]string {
	var roles []string
	for _, role := range []Role{RoleAgents, RoleTools, RoleTriggers} {
		if h.opts.has(role) {
			roles = append(roles, string(role))
		}
	}
	about := map[string]string{bus.AboutRoles: strings.Join(roles, ","), bus.AboutMaxStore: strconv.FormatInt(h.maxStore(), 10)}
	switch {
	case h.server == nil:
	case h.opts.Sync == 0:
		about[bus.AboutSync] = "always"
	default:
		about[bus.AboutSync] = h.opts.Sync.String()
	}
	return about
}
