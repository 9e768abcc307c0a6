package agents

import (
	"cmp"
	"errors"
	"fmt"
	"sync"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

const defaultMaxBacklog = 10_000

// withinBacklog adds the limit on a session's backlog to a handler of prompts. A
// limit of the stream's would also cap the subject that all sessions share, and
// drop a plain publish without a word.
func (w *Worker) withinBacklog(handle bus.Handler) bus.Handler {
	var trimming sync.Mutex
	return func(d bus.Delivery) error {
		if err := handle(d); err != nil {
			return err
		}
		q := bus.ReadPrompt(d.Msg)
		if q.NeedsRouting() || !countsAsBacklog(q) || q.Ref == events.RefOf(q.Ref.Agent, "", q.Prompt.ID) {
			return nil
		}
		agent, _ := w.config.Catalog.agent(q.Ref.Agent)
		limit := cmp.Or(max(agent.MaxBacklog, 0), defaultMaxBacklog)
		if over, err := w.bus.Inbox.Overflows(w.life, q, uint64(limit)); !over {
			return err
		}
		if !trimming.TryLock() {
			return bus.ErrElsewhere // It comes again. Handlers that queued here would hold up other sessions.
		}
		defer trimming.Unlock()
		return w.trim(q.Ref, limit)
	}
}

// countsAsBacklog leaves out a trigger's prompts, whose events would be lost, and forks and retries.
func countsAsBacklog(q bus.Queued) bool { return q.Prompt.Trigger == nil && !isOrdered(q.Prompt) }

// trim ends the runs of the prompts past the limit, out of turn, with an error.
func (w *Worker) trim(session events.Ref, limit int) error {
	kept := map[string]bool{}
	for q, err := range w.bus.Inbox.OfSession(w.life, session, 0) {
		switch {
		case err != nil:
			return err
		case w.taking.Err() != nil:
			return bus.ErrElsewhere
		case !countsAsBacklog(q):
			continue
		case len(kept) < limit || kept[q.Ref.Run]: // To refuse a repeat would end the first.
			kept[q.Ref.Run] = true
			continue
		}
		q.Refused = fmt.Sprintf("the session has %d prompts ahead of this one, which is its agent's max_backlog; send it later, with a new id", limit)
		err = w.startAs(q, func(started *events.RunStarted) error {
			started.Busy = true
			return nil
		})
		if err == nil {
			err = w.bus.Inbox.Remove(w.life, q.Seq)
		}
		if err != nil && !errors.Is(err, bus.ErrConflict) {
			return err
		}
	}
	return nil
}
