package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/internal/local"
	"github.com/keel-agents/keel/kv"
)

// peerTimeout is how long a cluster with too few servers for the replicas may be one that is still starting.
const peerTimeout = 15 * time.Second

// retryUntilNATSReady calls start again for as long as the user's NATS is not ready, since
// nobody can choose the order in which a machine or a cluster comes up.
func retryUntilNATSReady(ctx context.Context, opts Options, start func(context.Context) (*Host, error)) (*Host, error) {
	// attempt ends with ctx but has no deadline, or one request whose answer is lost would wait for all of it.
	attempt, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	var lastWarning, fewPeersSince time.Time
	for {
		h, err := start(attempt)
		if err == nil {
			return h, nil
		}
		if ctx.Err() != nil {
			return nil, errors.Join(ctx.Err(), err)
		}
		unready, fewPeers := bus.Unready(err)
		if !fewPeers || fewPeersSince.IsZero() {
			fewPeersSince = time.Now()
		}
		transient := unready || unreachable(err) && opts.waitsForNATS()
		permanent := errors.Is(err, nats.ErrPermissionViolation) || time.Since(fewPeersSince) > peerTimeout
		err = bus.WithFix(err)
		if opts.NATS == "" || permanent || !transient {
			return nil, err
		}
		if time.Since(lastWarning) > 10*time.Second {
			lastWarning = time.Now()
			opts.Logger.Warn("waiting for NATS", "error", err)
		}
		if cancelled := bus.Pause(ctx, 500*time.Millisecond); cancelled != nil {
			return nil, errors.Join(ctx.Err(), err)
		}
	}
}

// connectError is a failure to connect, as opposed to an error on a connection.
type connectError struct{ error }

func (e connectError) Error() string { return "connect to NATS: " + e.error.Error() }
func (e connectError) Unwrap() error { return e.error }

// unreachable reports whether nothing answered at the address, as opposed to a refusal of
// credentials, a TLS failure or a malformed address, which waiting would not fix.
func unreachable(err error) bool {
	failed, connecting := errors.AsType[connectError](err)
	op, network := errors.AsType[*net.OpError](failed.error)
	_, misspelled := errors.AsType[*net.AddrError](failed.error)
	return connecting && (network && !misspelled && (op.Op == "dial" || op.Op == "read") && !errors.Is(err, nats.ErrTLS) ||
		errors.Is(err, nats.ErrNoServers) || errors.Is(err, io.EOF))
}

func (o Options) waitsForNATS() bool {
	chosen := nats.Options{RetryOnFailedConnect: true}
	for _, option := range o.NATSOptions {
		_ = option(&chosen) // Connecting reports the same error.
	}
	return chosen.RetryOnFailedConnect
}

func (h *Host) connect(context.Context) (err error) {
	opts := h.opts
	options := append([]nats.Option{
		nats.Name("keel"), bus.StayConnected, nats.IgnoreAuthErrorAbort(),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { h.log.Warn("NATS reports an error", "error", err) }),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) {
			if err != nil {
				h.log.Warn("lost the connection to NATS; reconnecting", "error", err)
			}
		}),
		nats.ReconnectHandler(func(nc *nats.Conn) { h.log.Info("reconnected", "url", nc.ConnectedUrlRedacted()) }),
		nats.NoCallbacksAfterClientClose(),
		nats.ClosedHandler(func(nc *nats.Conn) { h.fail(fmt.Errorf("NATS closed the connection: %w", nc.LastError())) }),
	}, opts.NATSOptions...)

	if opts.NATS != "" {
		if opts.Token != "" {
			options = append(options, nats.Token(opts.Token))
		}
		// The client's own retries would hide a wrong password or certificate.
		h.nc, err = local.Connect(opts.NATS, append(options, nats.RetryOnFailedConnect(false))...)
		if err != nil {
			return connectError{err}
		}
		return nil
	}
	if h.server == nil {
		h.server, err = embedded.Start(embedded.Options{
			Dir: opts.Data, Listen: opts.Listen, Token: h.access.nats, Sync: opts.Sync, Logger: h.log, OnFailure: h.fail,
			// Or a client that comes at once would find the port and no token.
			OnListen: func(address string) { h.announce(local.Runtime{NATS: address, Embedded: true, Token: h.access.nats}) },
		})
		if err != nil {
			return err
		}
		h.stopServer = h.server.Close
	}
	h.nc, err = h.server.Connect(append(options, nats.PingInterval(0))...) // It cannot be lost, only busy.
	return err
}

// explainDenied names the permission whose lack made a start fail. NATS only lets such a request time out.
func (h *Host) explainDenied(err error) error {
	if h.nc != nil && errors.Is(h.nc.LastError(), nats.ErrPermissionViolation) {
		return fmt.Errorf("%w; give this NATS user a worker's permissions, which docs/operations.md lists", h.nc.LastError())
	}
	return err
}

// provision checks the server, creates what is missing, and checks what was there.
func (h *Host) provision(ctx context.Context) (err error) {
	h.client, err = keel.New(h.nc)
	if err != nil {
		return err
	}
	h.bus, err = bus.New(h.nc, bus.WithLogger(h.log), bus.WithMaxStore(h.opts.MaxStore))
	if err != nil {
		return err
	}
	defer h.bus.Store.LiftLimit()()
	if h.server != nil {
		defer func() { err = h.server.ExplainFull(err) }()
	}
	if err := h.bus.Store.Provision(ctx, h.opts.Replicas); err != nil {
		return err
	}
	if err := kv.New(h.bus).Provision(ctx, h.opts.Replicas); err != nil {
		return err
	}
	h.reportScrubbed(ctx)
	flaws, err := h.bus.Store.Inspect(ctx, h.opts.Replicas)
	for _, flaw := range flaws {
		if flaw.Fatal {
			err = errors.Join(err, flaw)
		} else {
			h.log.Warn(flaw.Error())
		}
	}
	return err
}

// reportScrubbed reports the corrupt records that the embedded server's start found.
func (h *Host) reportScrubbed(ctx context.Context) {
	if h.server == nil {
		return
	}
	for _, r := range h.server.Scrubbed() {
		why := errors.New("it failed its checksum, and its content is lost; check the disk")
		if r.Restored {
			why = errors.New("a bit of it had flipped, and was restored; check the disk")
		}
		h.bus.Damage.Report(ctx, r.Stream, bus.Msg{Seq: r.Seq, Subject: r.Subject}, why)
	}
}

// shareFlushes has the embedded server flush many writes as one, if it would otherwise flush each.
func (h *Host) shareFlushes(ctx context.Context) error {
	if h.server == nil || h.opts.Sync > 0 {
		return nil
	}
	return h.bus.Store.EnableGroupCommit(ctx)
}
