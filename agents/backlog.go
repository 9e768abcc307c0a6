package agents

import (
	"cmp"
	"errors"
	"fmt"
	"sync"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

const defaultMaxBacklog = 10_000

// withinBacklog adds the limit on a session's backlog to a handler of prompts. A limit on the
// stream would also cap the subject that all sessions share, and drop a plain publish silently.
func (w *Worker) withinBacklog(handle bus.Handler) bus.Handler {
	var trimming sync.Mutex
	return func(d bus.Delivery) error {
		if err := handle(d); err != nil {
			return err
		}
		if w.sweeper.hasTaken(d.Seq) {
			return nil
		}
		q := bus.ReadPrompt(d.Msg)
		if q.NeedsRouting() || !countsAsBacklog(q) || q.OpensSession() {
			return nil
		}
		limit := w.maxBacklog(q.Ref.Agent)
		// One less, since the run under way counts even if its prompt has left the inbox.
		if over, err := w.bus.Inbox.Overflows(w.lifetime, q, uint64(limit-1)); !over {
			return err
		}
		locked := trimming.TryLock()
		if !locked {
			return bus.ErrElsewhere // It comes again. Handlers that queued here would hold up other sessions.
		}
		defer trimming.Unlock()
		return w.trimBacklog(q.Ref, limit)
	}
}

func (w *Worker) maxBacklog(agent string) int {
	a, _ := w.config.Catalog.agent(agent)
	return cmp.Or(max(a.MaxBacklog, 0), defaultMaxBacklog)
}

// countsAsBacklog leaves out a trigger's prompts, whose events would be lost, and forks and retries.
func countsAsBacklog(q bus.Queued) bool {
	return q.Prompt.Trigger == nil && !loop.IsForkOrRetry(q.Prompt)
}

// trimBacklog ends the runs of the prompts past the limit, out of turn, with an error.
func (w *Worker) trimBacklog(session events.Ref, limit int) error {
	head, err := w.store.Head(w.lifetime, session)
	if err != nil {
		return err
	}
	passed, err := w.store.Passed(w.lifetime, head)
	if err != nil {
		return err
	}
	kept := map[string]bool{}
	if head.LongRun > 0 {
		kept[head.Run] = true
	}
	for q, err := range w.bus.Inbox.OfSession(w.lifetime, session, passed) {
		switch {
		case err != nil:
			return err
		case w.accepting.Err() != nil:
			return bus.ErrElsewhere
		case !countsAsBacklog(q):
			continue
		case len(kept) < limit || kept[q.Ref.Run]: // To refuse a duplicate would end the first.
			kept[q.Ref.Run] = true
			continue
		}
		q.Refused = fmt.Sprintf("the session has %d prompts ahead of this one, which is its agent's max_backlog; send it later, with a new id", limit)
		err = w.startAs(q, func(started *events.RunStarted) error {
			started.Busy = true
			return nil
		})
		if err == nil {
			err = w.bus.Inbox.Remove(w.lifetime, q.Seq)
		}
		if err != nil && !errors.Is(err, bus.ErrConflict) {
			return err
		}
	}
	return nil
}
