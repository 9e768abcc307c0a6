package host

import (
	"context"
	"errors"
	"sync"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
)

// provision checks the server, creates what is missing, and checks what was there.
func (h *Host) provision(ctx context.Context) (err error) {
	if h.client, err = keel.New(h.nc); err != nil {
		return err
	}
	if h.bus, err = bus.New(h.nc); err != nil {
		return err
	}
	h.bus.Store.ReportTo(h.log)
	h.bus.Store.Limit(h.opts.MaxStore)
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

// shareFlushes has the embedded server flush many writes as one, if it would otherwise flush each.
func (h *Host) shareFlushes(ctx context.Context) error {
	if h.server == nil || h.opts.Sync > 0 {
		return nil
	}
	return kv.New(h.bus).ShareFlushes(ctx, h.server.PrepareBatches)
}

// startUpkeep begins the work that keeps the store in order.
func (h *Host) startUpkeep(ctx context.Context) error {
	ctx, stop := context.WithCancel(context.WithoutCancel(ctx))
	var upkeep sync.WaitGroup
	upkeep.Go(h.bus.Store.KeepRoom(ctx, h.log))
	if h.opts.has(RoleAgents) {
		upkeep.Go(func() { h.keepPruning(ctx) })
	}
	h.stopUpkeep = func() { stop(); upkeep.Wait() }
	return nil
}
