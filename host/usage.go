package host

import (
	"context"
	"errors"
	"time"

	"github.com/keel-agents/keel/agents/quota"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
)

// foldEvery is the pause between two folds of the log into the totals of usage. Readers add what
// came since, and the server still has it in memory.
const foldEvery = 3 * time.Second

// prepareQuotas comes before the config is applied, which sets them.
func (h *Host) prepareQuotas(context.Context) error {
	h.quotas = quota.New(h.bus)
	return nil
}

// usageLoop keeps the stored totals, and this process's view of the quotas, close to the log until ctx ends.
func (h *Host) usageLoop(ctx context.Context) {
	store := kv.New(h.bus)
	for failures := 0; ; {
		if err := bus.Pause(ctx, foldEvery); err != nil {
			return
		}
		err := errors.Join(store.FoldUsage(ctx), store.TidyUsage(ctx), h.quotas.CatchUp(ctx))
		if err == nil || ctx.Err() != nil {
			failures = 0
			continue
		}
		failures++
		if failures%10 == 0 { // A change of leader fails one or two.
			h.log.Warn("cannot add to the totals of usage, and will try again", "error", err)
		}
	}
}
