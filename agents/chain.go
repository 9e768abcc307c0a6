package agents

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/kv"
)

// inChain returns a context for a run's tools and hooks. The events and prompts that
// they send with it stay in the run's chain, so a loop through them is bounded too.
func inChain(ctx context.Context, first events.Event) context.Context {
	return chain.With(ctx, chain.NewLink(first.TriggerChain, first.TriggerDepth))
}

// linkOf is the place of a run with a cause, which may be nil.
func linkOf(cause *events.Cause) chain.Link {
	if cause == nil {
		return chain.Link{}
	}
	return chain.NewLink(cmp.Or(cause.Chain, cause.EventID), min(max(cause.Depth, 1), events.MaxTriggerDepth+1))
}

// joinChain counts a run against its cause, or says why it may not run.
func (w *Worker) joinChain(run string, started events.RunStarted) (refused string, err error) {
	link := linkOf(started.Trigger)
	switch {
	case link.Depth > events.MaxTriggerDepth:
		return fmt.Sprintf("skills have triggered each other to a depth of %d, which is the limit; narrow a trigger's subject or filter", events.MaxTriggerDepth), nil
	case link.Depth == 0, started.Origin != nil:
		return "", nil // A person asked for it.
	case started.Trigger.Subject != "":
		return "", nil // Its trigger has counted it.
	}
	err = w.store.JoinChain(w.life, link, run, 0)
	if errors.Is(err, kv.ErrChainFull) {
		return err.Error(), nil
	}
	return "", err
}
