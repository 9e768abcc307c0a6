package host

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
)

// startMaintenance begins the work that keeps the store in order.
func (h *Host) startMaintenance(ctx context.Context) error {
	ctx, stop := context.WithCancel(context.WithoutCancel(ctx))
	var maintenance sync.WaitGroup
	h.stopMaintenance = func() { stop(); maintenance.Wait() }
	if h.server != nil || h.opts.has(RoleAgents) && !h.bus.Streams.EmbeddedElsewhere() {
		eraseLoop, err := h.serveErasures(ctx)
		if err != nil {
			return err
		}
		maintenance.Go(eraseLoop)
	}
	maintenance.Go(h.bus.Store.WatchCapacity(ctx, h.log))
	if h.server != nil || h.opts.has(RoleAgents) { // No other process may seal an embedded store, whatever this one's roles.
		maintenance.Go(func() { h.sealLoop(ctx) })
	}
	if h.opts.has(RoleAgents) {
		maintenance.Go(func() { h.pruneLoop(ctx) })
		maintenance.Go(func() { h.usageLoop(ctx) })
		maintenance.Go(func() { h.orphanLoop(ctx) })
	}
	return nil
}

// pruneLoop applies the config's retention until ctx ends. With nothing to erase, a pass is two reads.
func (h *Host) pruneLoop(ctx context.Context) {
	var pruned time.Time
	for {
		if err := bus.Pause(ctx, watchInterval); err != nil {
			return
		}
		retention := h.currentConfig().File.Retention
		if retention <= 0 || time.Since(pruned) < min(retention/10, time.Minute) {
			continue
		}
		erased, err := h.client.Prune(ctx, time.Now().Add(-retention))
		pruned = time.Now()
		if err != nil && ctx.Err() == nil {
			h.log.Warn("cannot erase old runs, and will try again", "error", err)
		} else if erased > 0 {
			h.log.Debug("erased the runs that are past their retention", "runs", erased)
		}
	}
}

// orphanLoop removes the chunks of payloads that have no name, until ctx ends. A kill leaves them.
// No delete can find them, and they hold users' text.
func (h *Host) orphanLoop(ctx context.Context) {
	const every = 10 * time.Minute
	for {
		if err := bus.Pause(ctx, every); err != nil {
			return
		}
		if err := h.bus.Blobs.RemoveUnfinished(ctx); err != nil && ctx.Err() == nil {
			h.log.Warn("cannot remove unfinished payloads, and will try again", "error", err)
		}
	}
}

const (
	defaultSealAfter = time.Hour
	// sealEvery is the pause between two passes, unless the first left work.
	sealEvery = time.Second
	sealLease = "keel-sealer"
	// natsFlush is how long a NATS server takes by default to flush a write, with a margin.
	natsFlush = 150 * time.Second
)

// sealLoop moves old runs and sessions to the archive until ctx ends. On a user's NATS the
// processes take turns by a lease, which only saves effort.
func (h *Host) sealLoop(ctx context.Context) {
	report := &sealReport{log: h.log}
	for ctx.Err() == nil {
		var err, leaseErr error
		if h.server != nil {
			err = h.seal(ctx, report)
		} else {
			leaseErr = h.bus.Leases.With(ctx, sealLease, func(ctx context.Context) { err = h.seal(ctx, report) })
		}
		if errors.Is(err, bus.ErrCannotSeal) {
			h.log.Debug("leaves sealing to the runtime that it has joined")
			return
		}
		report.failed(ctx, cmp.Or(err, leaseErr))
		_ = bus.Pause(ctx, sealEvery) // The loop's condition sees that ctx has ended.
	}
}

// seal makes passes until ctx ends. It has a connection of its own, since the server
// takes one connection's reads and writes in turn, and runs should not wait behind its batches.
func (h *Host) seal(ctx context.Context, report *sealReport) error {
	opts := h.nc.Opts
	opts.Name, opts.DisconnectedErrCB, opts.ReconnectedCB, opts.ClosedCB = "keel sealer", nil, nil, nil
	nc, err := opts.Connect()
	if err != nil {
		return err
	}
	defer nc.Close()
	own, err := bus.New(nc, bus.WithLogger(h.log), bus.WithMaxStore(h.opts.MaxStore))
	if err != nil {
		return err
	}
	sealer := own.NewSealer()
	for ctx.Err() == nil && !nc.IsClosed() {
		h.sealing.Lock()
		progress, err := sealer.Pass(ctx, h.sealPolicy())
		h.sealing.Unlock()
		switch {
		case errors.Is(err, bus.ErrCannotSeal):
			return err
		case err != nil:
			report.failed(ctx, err)
		default:
			report.passed(progress)
		}
		if !progress.More {
			_ = bus.Pause(ctx, sealEvery)
		}
	}
	return nil
}

func (h *Host) sealAfter() time.Duration {
	return cmp.Or(h.currentConfig().File.SealAfter, defaultSealAfter)
}

func (h *Host) sealPolicy() bus.SealPolicy {
	policy := bus.SealPolicy{After: h.sealAfter(), Settle: h.opts.Sync + h.opts.Sync/4 + time.Second}
	if h.server == nil {
		policy.Settle = min(natsFlush, policy.After)
	}
	for _, tool := range loop.ToolSpecs() {
		policy.LoopTools = append(policy.LoopTools, tool.Name)
	}
	return policy
}

// sealReport logs a sealer's progress through a backlog, such as that of a store which was
// just upgraded, and its failures. One that keeps up logs nothing.
type sealReport struct {
	log *slog.Logger
	// shown is when progress was last logged, or zero if there is no backlog. runs counts through one.
	shown time.Time
	runs  int
	// failingSince is when the failures in a row began, or were last logged.
	failingSince time.Time
}

func (r *sealReport) passed(progress bus.SealProgress) {
	const showEvery = 5 * time.Second
	r.failingSince = time.Time{}
	r.runs += progress.Runs
	if progress.More {
		if time.Since(r.shown) >= showEvery {
			r.log.Info("moving old runs to the archive", "runs", r.runs, "events_left", progress.Unsealed)
			r.shown = time.Now()
		}
		return
	}
	if !r.shown.IsZero() {
		r.log.Info("moved the old runs to the archive", "runs", r.runs)
	}
	r.shown, r.runs = time.Time{}, 0
}

// failed warns only of a failure that lasts, since a change of leader fails a pass or two.
func (r *sealReport) failed(ctx context.Context, err error) {
	if err == nil || ctx.Err() != nil || errors.Is(err, bus.ErrConflict) {
		return
	}
	if r.failingSince.IsZero() {
		r.failingSince = time.Now()
	}
	level := slog.LevelDebug
	if time.Since(r.failingSince) > 30*time.Second {
		level, r.failingSince = slog.LevelWarn, time.Now()
	}
	r.log.Log(ctx, level, "cannot seal old runs, and will try again", "error", err)
}
