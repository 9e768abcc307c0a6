package kv

import (
	"context"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/cache"
)

const specCacheBytes = 8 << 20

// Recorder makes a run's events stand alone, by adding what its log only names. It caches the
// pinned agents, so keep one for many runs. It is safe for concurrent use.
type Recorder struct {
	store *Store
	specs *cache.Cache[string, *events.AgentSpec]
}

// NewRecorder returns a recorder that reads from s.
func (s *Store) NewRecorder() *Recorder {
	return &Recorder{store: s, specs: cache.New[string, *events.AgentSpec](specCacheBytes)}
}

// Complete adds the session's earlier view to run.started, and the agent to the event that pinned
// it. It returns any other event as it is. The caller must not change what was added.
func (r *Recorder) Complete(ctx context.Context, e events.Event) (_ events.Event, err error) {
	switch d := e.Data.(type) {
	case events.RunStarted:
		d.View, err = r.store.View(ctx, e.Ref, d)
		e.Data = d
	case events.StepStart:
		if e.Step == 1 {
			d.Agent, err = r.spec(ctx, d.Spec)
			e.Data = d
		}
	case events.HookResult:
		if d.Spec != "" {
			d.Agent, err = r.spec(ctx, d.Spec)
			e.Data = d
		}
	}
	return e, err
}

func (r *Recorder) spec(ctx context.Context, hash string) (*events.AgentSpec, error) {
	if spec, ok := r.specs.Get(hash); ok {
		return spec, nil
	}
	spec, err := r.store.Spec(ctx, hash)
	if err != nil {
		return nil, err
	}
	r.specs.Add(hash, &spec)
	return &spec, nil
}
