package agents

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

// Generate makes one attempt at a model call outside any run, within the
// provider's rate limit. An empty name means the default agent's model, or else
// the first agent's. Nothing is stored.
func (w *Worker) Generate(ctx context.Context, name, system, prompt string) (response events.LLMResponse, err error) {
	model, err := w.config.Catalog.model(name)
	if err != nil {
		return response, err
	}
	if model.RequestsPerMinute > 0 {
		at, err := w.store.ReserveSlot(ctx, model.Provider, slotGap(model.RequestsPerMinute))
		if err == nil {
			err = bus.Pause(ctx, time.Until(at))
		}
		if err != nil {
			return response, err
		}
	}
	req := providers.Request{
		Messages: []events.Message{{Role: events.RoleUser, Text: prompt}},
		OnDelta:  func(providers.Delta) {}, // Streamed as a run is, so that it tests the same path.
	}
	if system != "" {
		req.System = []string{system}
	}
	if response, err = w.generate(ctx, model, req); err != nil {
		return response, fmt.Errorf("%s: %w", model.Name(), err)
	}
	response.Opaque = nil
	return response, nil
}

func (c *Catalog) model(name string) (events.ModelSpec, error) {
	names := c.Names()
	if name != "" || len(names) == 0 {
		return c.models.Resolve(name)
	}
	a, _ := c.agent(names[max(slices.Index(names, events.DefaultAgent), 0)])
	return c.ownModel(a)
}
