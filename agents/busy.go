package agents

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

func (w *Worker) whenBusy(agent string) WhenBusy {
	a, _ := w.config.Catalog.agent(agent)
	return cmp.Or(a.WhenBusy, Queue)
}

// rivals returns the prompts behind a session's run that when_busy applies to.
// A repeat, a retry and one that cannot run anyway only wait their turn.
func (w *Worker) rivals(ref events.Ref, head *kv.Head) ([]bus.Queued, error) {
	if w.whenBusy(ref.Agent) == Queue {
		return nil, nil
	}
	var rivals []bus.Queued
	for q, err := range w.bus.Inbox.OfSession(w.life, ref, head.PromptSeq) {
		if err == nil {
			_, err = w.bus.Runs.LastEvent(w.life, q.Ref.Run)
		}
		switch {
		case err == nil:
		case !errors.Is(err, bus.ErrNotFound):
			return nil, err
		case q.Ref.Run != head.Run && q.Refused == "" && !isOrdered(q.Prompt):
			rivals = append(rivals, q)
		}
	}
	return rivals, nil
}

// contend turns a run's rivals away, or cancels the run for them.
func (w *Worker) contend(r *run, s *state, rivals []bus.Queued) error {
	if len(rivals) == 0 || s.started.Refused != "" || s.started.Cancelled != nil {
		return nil // Such a run is about to end, and they are seen to then.
	}
	ref := rivals[0].Ref
	if w.whenBusy(ref.Agent) == Interrupt {
		cancel := events.CancelRequested{By: "keel", Reason: "a later prompt interrupted it: " + ref.Run}
		if s.first.Run == "" {
			if err := w.startCancelled(r, ref.Agent, cancel); err != nil {
				return err
			}
		}
		_, _, err := r.advance(w.life, func(s *state, _ time.Time) decision { return s.decideCancel(cancel) })
		return err
	}
	for _, q := range rivals {
		// It starts out of turn, and its session passes over it when it gets there.
		err := w.startAs(q, func(started *events.RunStarted) error {
			if started.Busy = started.Refused == ""; started.Busy {
				started.Refused = fmt.Sprintf("the session is busy with the run %s, and when_busy is reject; send the prompt with a new id once that has ended", r.id)
			}
			return nil
		})
		if err != nil && !errors.Is(err, bus.ErrConflict) {
			return err
		}
	}
	return nil
}
