package engine

import (
	"context"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/chain"
)

// inChain returns a context for a run's tools and hooks. The events and prompts that
// they send with it stay in the run's chain, so a loop through them is bounded too.
func inChain(ctx context.Context, first events.Event) context.Context {
	return chain.With(ctx, chain.NewLink(first.TriggerChain, first.TriggerDepth))
}
