package bus

import (
	"context"
	"errors"
	"iter"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/iterate"
)

// FollowPrompt is [Runs.Follow], except for a prompt that joined another run. After its own
// run.started it yields that run's events, from the run.steered that has the prompt. Their
// sequences still ascend, and both runs have ended by the time that it yields run.ended.
func (r *Runs) FollowPrompt(ctx context.Context, run string) iter.Seq2[events.Event, error] {
	return iterate.Over(func(emit func(events.Event) error) error {
		for e, err := range r.Follow(ctx, run) {
			if err != nil {
				return err
			}
			if err := emit(e); err != nil {
				return err
			}
			started, _ := e.Data.(events.RunStarted)
			if started.Joined == "" {
				continue
			}
			// If that run has been erased, this one's log still has the answer.
			if err := r.followJoined(ctx, e.Ref, started.Joined, emit); !errors.Is(err, ErrUnknownRun) {
				return err
			}
		}
		return nil
	})
}

// followJoined emits the events of a run from where a prompt joined it.
func (r *Runs) followJoined(ctx context.Context, prompt events.Ref, run string, emit func(events.Event) error) error {
	reached := false
	for e, err := range r.Follow(ctx, run) {
		if err != nil {
			return err
		}
		switch d := e.Data.(type) {
		case events.RunSteered:
			reached = reached || d.Run == prompt.Run
		case events.RunEnded:
			if _, err := r.AwaitEnd(ctx, prompt); err != nil {
				return err
			}
			d.Joined = run
			e.Data, reached = d, true
		}
		if !reached {
			continue
		}
		if err := emit(e); err != nil {
			return err
		}
	}
	return nil
}
