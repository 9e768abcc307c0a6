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
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
)

// A session runs its prompts one at a time, in order. Its inbox holds the prompts, and its head,
// a key that is only ever compared and set, says which of them it has claimed. The prompts that
// it has passed are left for the [sweeper].
//
// There is one shortcut. A prompt with no session is the first of a new one, and most such sessions
// never get a second. So its claim is not written: the guard of run.started lets only one worker
// start it, and the head is written once, with the turn. The claim is implied, since the prompt
// stays the oldest of its session until there is a head. Any other wake finds it and writes it.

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
	if d.Count > 1 {
		return w.wakeSession(q.Ref, wake{})
	}
	return w.wakeSession(q.Ref, wake{newPrompt: q.Seq})
}

// onAnyPrompt handles the prompts for agents that no worker has, whose runs end with an error.
// It also lets a prompt overtake another tenant's burst: see fairness.go.
func (w *Worker) onAnyPrompt(d bus.Delivery) error {
	agent := bus.AgentOf(d.Msg)
	err := w.checkAgentIsHere(agent)
	definition, here := w.config.Catalog.agent(agent)
	if definition.MaxRunning > 0 {
		w.overtake(d)
	}
	if here || errors.Is(err, bus.ErrElsewhere) {
		return nil
	}
	if err != nil {
		return err
	}
	return w.onPrompt(d)
}

// wake is what the caller of [Worker.wakeSession] brings. The zero value is always right.
type wake struct {
	// held is a slot under max_running, with which the run that it is for may start.
	held heldSlot
	// newPrompt is the sequence of a prompt that is delivered for the first time, and so may take the shortcut.
	newPrompt uint64
	// head saves a read. It must be new, or name a run that has ended, so that a write checks it.
	head *kv.Head
}

// wakeSession moves a session on until it has a run under way, or no prompt left. Any number of
// workers may do so at once, and any may die at any point: each move follows from what is
// stored, so the next wake makes the ones that are left.
func (w *Worker) wakeSession(ref events.Ref, by wake) error {
	for {
		err := w.moveSession(ref, by)
		if !errors.Is(err, bus.ErrConflict) {
			return err
		}
		by = wake{held: by.held} // Another worker has moved it.
	}
}

// wakeAfterRun wakes the session of a run that has ended. wroteEnd says that the caller appended run.ended.
func (w *Worker) wakeAfterRun(s *loop.State, wroteEnd bool) error {
	ref := s.First.Ref
	// A worker that was frozen assumes nothing, or it could give a head to a session that has been deleted since.
	if !wroteEnd || time.Since(s.Last.Time) > bus.AckWait/2 {
		return w.wakeSession(ref, wake{})
	}
	if head, noted := w.sweeper.noted(ref.Run, s.Started.PromptSeq); noted && head.Active {
		return w.wakeSession(ref, wake{head: &head})
	}
	head, err := w.store.Head(w.lifetime, ref)
	if err != nil {
		return err
	}
	if !head.Exists() && naming.IsUnnamed(ref.Session) && s.Started.After == "" && loop.TurnID(s) != "" {
		// Another worker took the shortcut. Or a power cut took the head, and the prompt was purged.
		head.Claim(bus.Queued{Ref: ref, Seq: s.Started.PromptSeq})
	}
	return w.wakeSession(ref, wake{head: &head})
}

func (w *Worker) moveSession(ref events.Ref, by wake) (err error) {
	head := by.head
	if head == nil {
		head = new(kv.Head)
		*head, err = w.store.Head(w.lifetime, ref)
	}
	for settled := false; err == nil && !settled; {
		if head.Active {
			settled, err = w.checkClaimedPrompt(ref, head, by.held)
		} else {
			settled, err = w.claimNextPrompt(ref, head, by.newPrompt)
		}
	}
	return err
}

// claimNextPrompt claims the next prompt for a free session, and starts its run. Here and
// below, settled says that the session has no further move to make.
func (w *Worker) claimNextPrompt(ref events.Ref, head *kv.Head, newPrompt uint64) (settled bool, err error) {
	passed, err := w.store.Passed(w.lifetime, *head)
	if err != nil {
		return false, err
	}
	q, err := w.bus.Inbox.NextAfter(w.lifetime, ref, passed)
	if errors.Is(err, bus.ErrNotFound) {
		return true, nil
	}
	if err == nil {
		err = w.checkAgentIsHere(ref.Agent)
	}
	if err != nil {
		return false, err
	}
	w.configFiles.now()
	head.Claim(q)
	opens := !head.Exists() && q.OpensSession()
	shortcut := opens && q.Seq == newPrompt && !w.needsSlot(q)
	if !shortcut {
		if err := w.store.SaveHead(w.lifetime, ref, head); err != nil {
			return false, err
		}
		// It may have started by the shortcut, or be a duplicate, which must take no ticket. The next move finds out.
		// So too for one that joined an earlier run, and has been through the hooks.
		if opens || w.needsSlot(q) || w.whenBusy(ref.Agent) == Steer {
			return false, nil
		}
	}
	return w.leavesQueued(ref.Agent), w.startClaimed(q, head, 0)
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
	case !unstarted && s.Ended == nil && s.Started.Joined != "":
		return true, w.resumeJoined(r)
	case !unstarted && s.Ended == nil:
		return true, w.applyWhenBusy(r, &s, waiting)
	case !unstarted && s.Started.PromptSeq == head.PromptSeq:
		if err := w.startJoined(&s); err != nil {
			return false, err
		}
		// If this is the first write of the head, any later prompt has its wake still to come.
		settled = !head.Exists()
		return settled, w.recordTurn(head, r, &s)
	}

	q, err := w.bus.Inbox.At(w.lifetime, head.PromptSeq)
	switch {
	case errors.Is(err, bus.ErrNotFound), err == nil && !head.Claimed(q):
		// Either the head has moved on, and saving it fails, or someone purged the prompt.
		if !head.Exists() {
			return false, bus.ErrConflict // The session was deleted, and must not get a head now.
		}
	case err != nil:
		return false, err
	case unstarted:
		if err := w.checkAgentIsHere(ref.Agent); err != nil {
			return false, bus.ErrElsewhere
		}
		if held.run == head.Run {
			return len(waiting) == 0, w.startClaimed(q, head, held.ticket)
		}
		if w.needsSlot(q) {
			return true, errors.Join(w.dispatcher.TakeTicket(w.lifetime, q.Ref, fmt.Sprint("prompt-", q.Seq)), w.applyWhenBusy(r, &s, waiting))
		}
		return len(waiting) == 0, w.startClaimed(q, head, 0)
	default:
		// The prompt is a duplicate of an earlier one, and gets the same answer.
		if err := w.bus.Inbox.Answer(w.lifetime, q.Reply, q.Ref, *s.Ended); err != nil {
			return false, err
		}
	}
	return false, w.freeSession(ref, head)
}

// startClaimed starts the run of the prompt that a head names.
func (w *Worker) startClaimed(q bus.Queued, head *kv.Head, ticket uint64) error {
	if err := w.startOrRefuse(q, head.Tip, ticket); err != nil {
		return err
	}
	w.sweeper.note(*head)
	return nil
}

// freeSession passes the claimed prompt, and adds any turn. After an error, head is as it was.
func (w *Worker) freeSession(ref events.Ref, head *kv.Head, turn ...kv.Turn) error {
	// The record goes first, since only the head says where it is.
	if err := w.bus.Inbox.RemoveLongRun(w.lifetime, head.Run, head.LongRun); err != nil {
		return err
	}
	free := *head
	free.Active, free.LongRun = false, 0
	if err := w.store.SaveHead(w.lifetime, ref, &free, turn...); err != nil {
		return err
	}
	*head = free
	w.sweeper.note(free)
	return nil
}

// recordTurn adds an ended run to its session, unless it never took a step, and frees the head.
// A turn that can never be stored is left out, or it would block the session for good.
func (w *Worker) recordTurn(head *kv.Head, r *run, s *loop.State) error {
	ref := s.First.Ref
	// After a power cut or a restore, a prompt that was passed can come up again. Its turn would take the session back.
	if loop.TurnID(s) == "" || s.Started.Turns < head.Turns {
		return w.freeSession(ref, head)
	}
	history, err := w.history(r, s)
	if err == nil {
		err = w.freeSession(ref, head, turnOf(s, history, head.Last))
	}
	if !bus.Permanent(err) {
		return err
	}
	w.bus.Damage.ReportRun(w.lifetime, ref, fmt.Errorf("its session goes on without its turn: %w", err))
	return asTransient(w.freeSession(ref, head))
}

// turnOf returns the turn of an ended run, whose session's last turn is last.
func turnOf(s *loop.State, history *events.View, last string) kv.Turn {
	turn, displaces := loop.NewTurn(s, history), ""
	if s.Started.After != last {
		displaces = last
	}
	return kv.Turn{
		ID: loop.TurnID(s), After: s.Started.After, Replaces: s.Started.Replaces, Displaces: displaces,
		Run: s.First.Run, Status: s.Ended.Status, Input: s.Started.Input, Output: s.Ended.Output,
		Usage: turn.Usage, Started: s.First.Time, Ended: s.Last.Time, Spec: s.Spec,
		Messages: turn.Messages, Carried: turn.Carried, Sent: s.Started.Sent, InView: turn.InView, Standing: turn.Standing,
	}
}

func (w *Worker) whenBusy(agent string) WhenBusy {
	a, _ := w.config.Catalog.agent(agent)
	return cmp.Or(a.WhenBusy, Queue)
}

// leavesQueued reports whether a session does nothing about the prompts behind its run. Under steer, the run takes them itself.
func (w *Worker) leavesQueued(agent string) bool {
	return w.whenBusy(agent) == Queue || w.whenBusy(agent) == Steer
}

// promptsBehind returns the prompts behind a session's run that when_busy applies to. A
// duplicate, a fork, a retry and one that will be refused anyway only wait their turn.
func (w *Worker) promptsBehind(ref events.Ref, head *kv.Head) ([]bus.Queued, error) {
	if w.leavesQueued(ref.Agent) {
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
