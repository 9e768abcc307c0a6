package host

import (
	"context"
	"time"

	"github.com/keel-agents/keel/bus"
)

// keepPruning applies the config's retention until ctx ends. With nothing to erase, a pass is two reads.
func (h *Host) keepPruning(ctx context.Context) {
	var pruned time.Time
	for bus.Pause(ctx, watchEvery) == nil {
		retention := h.assembly().File.Retention
		if retention <= 0 || time.Since(pruned) < min(retention/10, time.Minute) {
			continue
		}
		erased, err := h.client.Prune(ctx, time.Now().Add(-retention))
		if pruned = time.Now(); err != nil && ctx.Err() == nil {
			h.log.Warn("cannot erase old runs, and will try again", "error", err)
		} else if erased > 0 {
			h.log.Debug("erased the runs that are past their retention", "runs", erased)
		}
	}
}
