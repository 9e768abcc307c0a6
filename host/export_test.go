package host

import (
	"context"
	"errors"

	"github.com/keel-agents/keel/bus/embedded"
)

// StartOn starts a host as the one that embeds a server, which outlives it so that a test can go on looking at the store.
func StartOn(ctx context.Context, server *embedded.Server, opts Options) (*Host, error) {
	opts.NATS, opts.Open = "", true
	h := newHost(opts.withDefaults())
	h.server = server
	if err := h.start(ctx); err != nil {
		return nil, errors.Join(err, h.Close())
	}
	return h, nil
}

// Closed reports whether Close has been called.
func (h *Host) Closed() bool { return h.closed.Load() }
