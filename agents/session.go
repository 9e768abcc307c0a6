package agents

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

// A session runs its prompts one at a time, in order. Its inbox holds the prompts, and its head,
// a key that is only ever compared and set, says which of them it has claimed.

// onPrompt handles a prompt from its agent's queue. The delivery only wakes the session, which
// takes its prompts from the inbox itself, so the order of deliveries does not matter.
func (w *Worker) onPrompt(d bus.Delivery) error {
	if err := w.bus.Inbox.Await(w.lifetime, d.Seq); err != nil {
		return err
	}
	q := bus.ReadPrompt(d.Msg)
	if q.NeedsRouting() {
		defer w.routeLocks.lock(q.Subject())()
		return w.bus.Inbox.Route(w.lifetime, q)
	}
	return w.wakeSession(q.Ref, heldSlot{})
}

// onAnyPrompt handles the prompts for agents that no worker has, whose runs end with an error.
func (w *Worker) onAnyPrompt(d bus.Delivery) error {
	agent := bus.AgentOf(d.Msg)
	err := w.checkAgentIsHere(agent)
	if _, here := w.config.Catalog.agent(agent); here || errors.Is(err, bus.ErrElsewhere) {
		return nil
	}
	if err != nil {
		return err
	}
	return w.onPrompt(d)
}

// wakeSession moves a session on until it has a run under way, or an empty inbox. Any number of
// workers may do so at once, and any may die at any point: each move follows from what is
// stored, so the next wake makes the ones that are left.
//
// If the caller holds a slot under max_running, the run that it is for may start.
func (w *Worker) wakeSession(ref events.Ref, held heldSlot) error {
	for {
		err := w.moveSession(ref, held)
		if !errors.Is(err, bus.ErrConflict) { // After a conflict, another worker has moved it.
			return err
		}
	}
}

func (w *Worker) moveSession(ref events.Ref, held heldSlot) error {
	head, err := w.store.Head(w.lifetime, ref)
	for settled := false; err == nil && !settled; {
		if head.Active {
			settled, err = w.checkClaimedPrompt(ref, &head, held)
		} else {
			settled, err = w.claimNextPrompt(ref, &head)
		}
	}
	return err
}

// claimNextPrompt claims the oldest prompt for a free session, and starts its run. Here and
// below, settled says that the session has no further move to make.
func (w *Worker) claimNextPrompt(ref events.Ref, head *kv.Head) (settled bool, err error) {
	q, err := w.bus.Inbox.Next(w.lifetime, ref)
	switch {
	case errors.Is(err, bus.ErrNotFound):
		return true, nil
	case err != nil:
		return false, err
	case isClaimed(head, q): // Its run has ended.
		return false, w.bus.Inbox.Remove(w.lifetime, q.Seq)
	}
	if err := w.checkAgentIsHere(ref.Agent); err != nil {
		return false, err
	}
	head.Run, head.PromptSeq, head.Active = q.Ref.Run, q.Seq, true
	if err := w.store.SaveHead(w.lifetime, ref, head); err != nil {
		return false, err
	}
	w.config.Reload()
	if w.needsSlot(q) {
		return false, nil // It may be a duplicate, which must take no ticket. The next move finds out.
	}
	return w.whenBusy(ref.Agent) == Queue, w.startOrRefuse(q, head.Tip, 0)
}

// checkClaimedPrompt makes the next move for the prompt that the session has claimed: it starts
// its run, leaves that to work, or frees the session once it has ended.
func (w *Worker) checkClaimedPrompt(ref events.Ref, head *kv.Head, held heldSlot) (settled bool, err error) {
	// Before the run is read, so that a prompt that came after its end is not taken to have found it busy.
	waiting, err := w.promptsBehind(ref, head)
	if err != nil {
		return false, err
	}
	r := w.run(head.Run)
	r.invalidate()
	s, err := r.read(w.lifetime)
	unstarted := errors.Is(err, bus.ErrUnknownRun)
	switch {
	case err != nil && !unstarted:
		return false, err
	case !unstarted && s.Ended == nil:
		return true, w.applyWhenBusy(r, &s, waiting)
	case !unstarted && s.Started.PromptSeq == head.PromptSeq:
		return false, w.recordTurn(head, r, &s)
	}

	q, err := w.bus.Inbox.Next(w.lifetime, ref)
	switch {
	case errors.Is(err, bus.ErrNotFound), err == nil && !isClaimed(head, q):
		// Either the head has moved on, and saving it fails, or someone purged the prompt.
	case err != nil:
		return false, err
	case unstarted:
		if err := w.checkAgentIsHere(ref.Agent); err != nil {
			return false, bus.ErrElsewhere
		}
		if held.run == head.Run {
			return len(waiting) == 0, w.startOrRefuse(q, head.Tip, held.ticket)
		}
		if w.needsSlot(q) {
			return true, errors.Join(w.bus.Queues.TakeTicket(w.lifetime, q.Ref, fmt.Sprint("prompt-", q.Seq)), w.applyWhenBusy(r, &s, waiting))
		}
		return len(waiting) == 0, w.startOrRefuse(q, head.Tip, 0)
	default:
		// The prompt is a duplicate of an earlier one, and gets the same answer.
		if err := w.bus.Inbox.Answer(w.lifetime, q.Reply, q.Ref, *s.Ended); err != nil {
			return false, err
		}
	}
	head.Active = false
	return false, w.store.SaveHead(w.lifetime, ref, head)
}

func isClaimed(head *kv.Head, q bus.Queued) bool {
	return q.Seq == head.PromptSeq && q.Ref.Run == head.Run
}

// recordTurn adds an ended run to its session, unless it never took a step, and frees the head.
// A turn that can never be stored is left out, or it would block the session for good.
func (w *Worker) recordTurn(head *kv.Head, r *run, s *loop.State) error {
	head.Active = false
	if loop.TurnID(s) == "" {
		return w.store.SaveHead(w.lifetime, s.First.Ref, head)
	}
	without := *head
	history, err := w.history(r, s)
	if err == nil {
		err = w.store.SaveHead(w.lifetime, s.First.Ref, head, turnOf(s, history))
	}
	if !bus.Permanent(err) {
		return err
	}
	w.bus.Damage.ReportRun(w.lifetime, s.First.Ref, fmt.Errorf("its session goes on without its turn: %w", err))
	*head = without
	return asTransient(w.store.SaveHead(w.lifetime, s.First.Ref, head))
}

func turnOf(s *loop.State, history *events.View) kv.Turn {
	turn := loop.NewTurn(s, history)
	return kv.Turn{
		ID: loop.TurnID(s), After: s.Started.After, Replaces: s.Started.Replaces,
		Run: s.First.Run, Status: s.Ended.Status, Input: s.Started.Input, Output: s.Ended.Output,
		Usage: turn.Usage, Started: s.First.Time, Ended: s.Last.Time, Spec: s.Spec,
		Messages: turn.Messages, InView: turn.InView, Standing: turn.Standing,
	}
}

func (w *Worker) whenBusy(agent string) WhenBusy {
	a, _ := w.config.Catalog.agent(agent)
	return cmp.Or(a.WhenBusy, Queue)
}

// promptsBehind returns the prompts behind a session's run that when_busy applies to. A
// duplicate, a fork, a retry and one that will be refused anyway only wait their turn.
func (w *Worker) promptsBehind(ref events.Ref, head *kv.Head) ([]bus.Queued, error) {
	if w.whenBusy(ref.Agent) == Queue {
		return nil, nil
	}
	var waiting []bus.Queued
	for q, err := range w.bus.Inbox.OfSession(w.lifetime, ref, head.PromptSeq) {
		if err == nil {
			_, err = w.bus.Runs.LastEvent(w.lifetime, q.Ref.Run)
		}
		switch {
		case err == nil: // Its run has started already.
		case !errors.Is(err, bus.ErrNotFound):
			return nil, err
		case q.Ref.Run != head.Run && q.Refused == "" && !loop.IsForkOrRetry(q.Prompt):
			waiting = append(waiting, q)
		}
	}
	return waiting, nil
}

// applyWhenBusy rejects the prompts that wait behind a run, or cancels the run for them.
func (w *Worker) applyWhenBusy(r *run, s *loop.State, waiting []bus.Queued) error {
	if len(waiting) == 0 || s.Started.Refused != "" || s.Started.Cancelled != nil {
		return nil // Such a run is about to end, and they are handled then.
	}
	ref := waiting[0].Ref
	if w.whenBusy(ref.Agent) == Interrupt {
		cancel := events.CancelRequested{By: "keel", Reason: "a later prompt interrupted it: " + ref.Run}
		if s.First.Run == "" {
			if err := w.startCancelled(r, ref.Agent, cancel); err != nil {
				return err
			}
		}
		_, _, err := r.advance(w.lifetime, func(s *loop.State, _ time.Time) loop.Decision { return loop.DecideCancel(s, cancel) })
		return err
	}
	for _, q := range waiting {
		// It starts out of turn, and its session skips it when it gets there.
		err := w.startAs(q, func(started *events.RunStarted) error {
			started.Busy = started.Refused == ""
			if started.Busy {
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

const defaultMaxBacklog = 10_000

// withinBacklog adds the limit on a session's backlog to a handler of prompts. A limit on the
// stream would also cap the subject that all sessions share, and drop a plain publish silently.
func (w *Worker) withinBacklog(handle bus.Handler) bus.Handler {
	var trimming sync.Mutex
	return func(d bus.Delivery) error {
		if err := handle(d); err != nil {
			return err
		}
		q := bus.ReadPrompt(d.Msg)
		if q.NeedsRouting() || !countsAsBacklog(q) || q.Ref == q.Ref.RefOf(q.Ref.Agent, "", q.Prompt.ID) {
			return nil
		}
		agent, _ := w.config.Catalog.agent(q.Ref.Agent)
		limit := cmp.Or(max(agent.MaxBacklog, 0), defaultMaxBacklog)
		if over, err := w.bus.Inbox.Overflows(w.lifetime, q, uint64(limit)); !over {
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

// countsAsBacklog leaves out a trigger's prompts, whose events would be lost, and forks and retries.
func countsAsBacklog(q bus.Queued) bool {
	return q.Prompt.Trigger == nil && !loop.IsForkOrRetry(q.Prompt)
}

// trimBacklog ends the runs of the prompts past the limit, out of turn, with an error.
func (w *Worker) trimBacklog(session events.Ref, limit int) error {
	kept := map[string]bool{}
	for q, err := range w.bus.Inbox.OfSession(w.lifetime, session, 0) {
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

// subjectLocks keeps one process's handlers from all moving the same prompts. Each subject
// has a lock of its own while it is in use, so a slow one holds up no other. The zero value is ready.
type subjectLocks struct {
	mu    sync.Mutex
	inUse map[string]*subjectLock
}

type subjectLock struct {
	sync.Mutex
	users int
}

func (l *subjectLocks) lock(subject string) (unlock func()) {
	l.mu.Lock()
	if l.inUse == nil {
		l.inUse = map[string]*subjectLock{}
	}
	own := l.inUse[subject]
	if own == nil {
		own = &subjectLock{}
		l.inUse[subject] = own
	}
	own.users++
	l.mu.Unlock()

	own.Lock()
	return func() {
		own.Unlock()
		l.mu.Lock()
		defer l.mu.Unlock()
		own.users--
		if own.users == 0 {
			delete(l.inUse, subject)
		}
	}
}
