package agents

import (
	"errors"
	"fmt"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

// onAnyPrompt sees to the prompts that no agent's own queue delivers.
func (w *Worker) onAnyPrompt(d bus.Delivery) error {
	agent := bus.AgentOf(d.Msg)
	err := w.leaveIfElsewhere(agent)
	if _, here := w.config.Catalog.agent(agent); here || errors.Is(err, bus.ErrElsewhere) {
		return nil
	}
	if err != nil {
		return err
	}
	return w.onPrompt(d)
}

func (w *Worker) onPrompt(d bus.Delivery) error {
	if err := w.bus.Inbox.Await(w.life, d.Seq); err != nil {
		return err
	}
	q := bus.ReadPrompt(d.Msg)
	if q.NeedsRouting() {
		defer w.routes.lock(q.Subject())()
		return w.bus.Inbox.Route(w.life, q)
	}
	return w.wake(q.Ref, place{})
}

// wake moves ref's session on, until it has a run under way or an empty inbox.
// Any number of workers may do so at once, and any may die at any point: each
// move is read off what is stored, so the next wake makes the ones that are left.
//
// If the caller holds a place, the run that it is for may start.
func (w *Worker) wake(ref events.Ref, held place) error {
	for {
		head, err := w.store.Head(w.life, ref)
		for settled := false; err == nil && !settled; {
			if head.Active {
				settled, err = w.attend(ref, &head, held)
			} else {
				settled, err = w.takeNext(ref, &head)
			}
		}
		if !errors.Is(err, bus.ErrConflict) {
			return err
		}
	}
}

// takeNext claims the oldest prompt for a free session, and starts its run.
func (w *Worker) takeNext(ref events.Ref, head *kv.Head) (settled bool, err error) {
	q, err := w.bus.Inbox.Next(w.life, ref)
	switch {
	case errors.Is(err, bus.ErrNotFound):
		return true, nil
	case err != nil:
		return false, err
	case took(head, q):
		return false, w.bus.Inbox.Remove(w.life, q.Seq)
	}
	if err := w.leaveIfElsewhere(ref.Agent); err != nil {
		return false, err
	}
	head.Run, head.PromptSeq, head.Active = q.Ref.Run, q.Seq, true
	if err := w.store.SaveHead(w.life, ref, head); err != nil {
		return false, err
	}
	w.config.Reload()
	if w.needsPlace(q) {
		return false, nil // It may be a repeat, which attend finds out.
	}
	return w.whenBusy(ref.Agent) == Queue, w.beginOrRefuse(q, head.Tip, 0)
}

// beginOrRefuse refuses a prompt whose run.started can never be stored, which would otherwise block its session.
func (w *Worker) beginOrRefuse(q bus.Queued, after kv.Tip, ticket uint64) error {
	err := w.begin(q, after, ticket)
	if !bus.Permanent(err) {
		return err
	}
	q.Refused = "the prompt cannot run, since " + reasonOf(err)
	return asTransient(w.begin(q, after, ticket))
}

func took(head *kv.Head, q bus.Queued) bool { return q.Seq == head.PromptSeq && q.Ref.Run == head.Run }

// attend sees to the prompt that the session has claimed.
func (w *Worker) attend(ref events.Ref, head *kv.Head, held place) (settled bool, err error) {
	// Before the run is read, so that none of them can have come after its end.
	rivals, err := w.rivals(ref, head)
	if err != nil {
		return false, err
	}
	r := w.run(head.Run)
	r.distrust()
	s, err := r.read(w.life)
	unstarted := errors.Is(err, bus.ErrUnknownRun)
	switch {
	case err != nil && !unstarted:
		return false, err
	case !unstarted && s.ended == nil:
		return true, w.contend(r, &s, rivals)
	case !unstarted && s.started.PromptSeq == head.PromptSeq:
		return false, w.recordTurn(head, r, &s)
	}

	q, err := w.bus.Inbox.Next(w.life, ref)
	switch {
	case errors.Is(err, bus.ErrNotFound), err == nil && !took(head, q):
		// Either the head has moved on, and saving it fails, or someone purged the prompt.
	case err != nil:
		return false, err
	case unstarted && w.leaveIfElsewhere(ref.Agent) != nil:
		return false, bus.ErrElsewhere
	case unstarted && held.run != head.Run && w.needsPlace(q):
		return true, errors.Join(w.bus.Queues.TakeTicket(w.life, q.Ref, fmt.Sprint("prompt-", q.Seq)), w.contend(r, &s, rivals))
	case unstarted && held.run == head.Run:
		return len(rivals) == 0, w.beginOrRefuse(q, head.Tip, held.ticket)
	case unstarted:
		return len(rivals) == 0, w.beginOrRefuse(q, head.Tip, 0)
	default:
		// The prompt repeats an earlier one, and gets the same answer.
		if err := w.bus.Inbox.Answer(w.life, q.Reply, q.Ref, *s.ended); err != nil {
			return false, err
		}
	}
	head.Active = false
	return false, w.store.SaveHead(w.life, ref, head)
}

// recordTurn adds an ended run to its session, unless it never took a step, and frees the head.
func (w *Worker) recordTurn(head *kv.Head, r *run, s *state) error {
	if head.Active = false; s.turnID() == "" {
		return w.store.SaveHead(w.life, s.first.Ref, head)
	}
	without := *head
	past, err := w.history(r, s)
	if err == nil {
		err = w.store.SaveHead(w.life, s.first.Ref, head, s.turn(past))
	}
	if !bus.Permanent(err) {
		return err
	}
	w.bus.Damage.ReportRun(w.life, s.first.Ref, fmt.Errorf("its session goes on without its turn: %w", err))
	*head = without
	return asTransient(w.store.SaveHead(w.life, s.first.Ref, head))
}
