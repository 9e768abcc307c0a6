// Package toolserver serves Go tools to a Keel that runs in other processes. Its
// tools appear to agents when it starts, and disappear when it stops. It links no
// NATS server and no provider SDK. Begin with [Start].
package toolserver

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
)

// Options configures a [Server].
type Options struct {
	// Tools are the tools to serve.
	Tools []tools.Tool
	// Middleware wraps their calls. Arguments are rewritten where the agents run, and not here.
	Middleware []tools.Middleware
	// HostName matters only to tools that are OnHost. It is "local" by default.
	HostName string
	// Logger is [slog.Default] by default.
	Logger *slog.Logger
}

// Server runs the calls of its tools. Several with the same tools share the work.
type Server struct {
	worker *agents.Worker
}

// Start returns once agents can use the tools. A runtime must have started on
// the NATS account before. The connection stays the caller's to close.
func Start(ctx context.Context, nc *nats.Conn, opts Options) (*Server, error) {
	registry := &tools.Registry{}
	for _, tool := range opts.Tools {
		if err := registry.Add(tool); err != nil {
			return nil, err
		}
	}
	b, err := bus.New(nc)
	if err != nil {
		return nil, err
	}
	worker, err := agents.StartWorker(ctx, agents.WorkerConfig{
		Bus: b, Catalog: agents.NewCatalog(providers.NewRegistry(), registry), Logger: cmp.Or(opts.Logger, slog.Default()),
		ID: rand.Text(), Host: cmp.Or(opts.HostName, agents.DefaultHost), Tools: true, Middleware: opts.Middleware,
	})
	if err != nil {
		return nil, fmt.Errorf("serve the tools (has a runtime started on this NATS server?): %w", err)
	}
	return &Server{worker: worker}, nil
}

// Stop withdraws the tools. It waits for running calls that are not idempotent, until ctx ends.
func (s *Server) Stop(ctx context.Context) { s.worker.Stop(ctx) }
