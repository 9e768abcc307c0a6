package agents

import (
	"context"
	"encoding/json"
	"errors"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

// A run that waits holds no worker. These handlers bring it back: each asks the loop, and appends
// at most one event, which is the run's next hand-off.

// park puts in place all that a waiting run needs to come back. Each part is idempotent.
func (w *Worker) park(run string, p loop.Park) error {
	var errs []error
	for _, t := range p.Timers {
		errs = append(errs, w.bus.Queues.SetTimer(w.lifetime, bus.Timer{Run: run, Number: t.Number}, t.At))
	}
	for _, wait := range p.Waits {
		errs = append(errs, w.ensureWait(waitOf(wait)))
	}
	for _, watch := range p.Watches {
		errs = append(errs, w.ensureWait(waitFor(watch)))
	}
	for _, first := range p.Children {
		errs = append(errs, w.ensureChild(first))
	}
	return errors.Join(errs...)
}

// onCancel stops a run's calls in this process, and has any that is about to begin read the log first.
func (w *Worker) onCancel(run string) {
	if r, cached := w.runs.Get(run); cached {
		r.invalidate()
	}
	w.calls.cancel(run)
}

// callsInFlight lets a cancel reach the model and tool calls of this process.
type callsInFlight struct {
	mu    sync.Mutex
	stops map[string][]*context.CancelCauseFunc
}

// begin returns a context that ends if the run is cancelled. Call it before
// reading the run's state, so that no cancel can fall between the two.
func (c *callsInFlight) begin(parent context.Context, run string) (ctx context.Context, done func()) {
	ctx, stop := context.WithCancelCause(parent)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stops == nil {
		c.stops = map[string][]*context.CancelCauseFunc{}
	}
	c.stops[run] = append(c.stops[run], &stop)
	return ctx, func() {
		stop(nil)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.stops[run] = slices.DeleteFunc(c.stops[run], func(f *context.CancelCauseFunc) bool { return f == &stop })
		if len(c.stops[run]) == 0 {
			delete(c.stops, run)
		}
	}
}

func (c *callsInFlight) cancel(run string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, stop := range c.stops[run] {
		(*stop)(loop.ErrCancelled)
	}
}

// onTimer handles a timer that is due: a backoff, a sleep, or the deadline of a wait, an approval or an answer.
func (w *Worker) onTimer(d bus.Delivery) error {
	timer := bus.ReadTimer(d.Msg)
	r := w.run(timer.Run)
	r.invalidate()
	err := w.checkWaitsBeforeTimeout(r, timer.Number)
	if err == nil {
		_, _, err = w.advanceWithRetry(w.accepting, r, func(s *loop.State, _ time.Time) loop.Decision { return loop.DecideTimer(s, timer.Number) })
	}
	if errors.Is(err, bus.ErrUnknownRun) {
		return nil
	}
	return w.abortIfPermanent(timer.Run, err)
}

// checkWaitsBeforeTimeout ends a wait whose timer is due with its event, if that came in time.
// After downtime the timer may be delivered before the event is.
func (w *Worker) checkWaitsBeforeTimeout(r *run, timer int) error {
	s, err := r.snapshot(w.lifetime)
	for _, wait := range loop.WaitsEndingAt(&s, timer) {
		err = errors.Join(err, w.ensureWait(waitOf(wait)))
	}
	return errors.Join(err, w.awaitJobResults(&s, timer))
}

// waitOf returns a call of wait_for_event as it is stored.
func waitOf(open loop.Wait) kv.Wait {
	return kv.Wait{Run: open.Run, CallID: open.CallID, Subject: open.Subject, Filter: open.Filter, Since: open.Since, Until: open.Until, Requires: open.Requires}
}

// ensureWait stores a wait, and ends it at once if its event has already come.
func (w *Worker) ensureWait(wait kv.Wait) error {
	match, found, err := w.config.AddWait(w.lifetime, w.bus, wait)
	if found && err == nil {
		return w.Deliver(w.lifetime, wait, match)
	}
	return err
}

// Deliver ends a call of wait_for_event with an event, or withdraws an approval for one. It does
// nothing if the call has ended or the run is gone.
func (w *Worker) Deliver(ctx context.Context, wait kv.Wait, match kv.Match) error {
	if wait.Void != nil {
		return w.abortIfPermanent(wait.Run, w.withdrawApproval(ctx, wait, match))
	}
	err := w.deliverResult(ctx, wait.Run, events.ToolResult{CallID: wait.CallID, Status: events.ToolOK, Output: match.Output, EventTime: match.Time})
	return w.abortIfPermanent(wait.Run, err)
}

// ensureChild starts a sub-agent's run unless it has started, and passes on a cancel.
func (w *Worker) ensureChild(first events.Event) error {
	started, _ := first.Data.(events.RunStarted)
	started.Model = w.firstModel(first.Agent, "")
	var err error
	if started.Cancelled == nil { // A cancel must get through even if the session cannot be read.
		started.State, err = w.sessionState(first.ParentRun)
	}
	if err != nil {
		return err
	}
	first.Data = started
	child := w.run(first.Run)
	err = child.start(w.lifetime, first)
	if !errors.Is(err, bus.ErrConflict) {
		return err
	}
	if started.Cancelled == nil {
		return nil
	}
	_, s, err := child.advance(w.lifetime, func(s *loop.State, _ time.Time) loop.Decision { return loop.DecideCancel(s, *started.Cancelled) })
	if started.Cancelled.Damaged && s.Ended != nil && s.Started.Parent != nil {
		return w.deliverResult(w.lifetime, first.ParentRun, loop.ResultForParent(&s)) // Its report may be what was lost.
	}
	return err
}

// sessionState returns the state of a run's session, as the run has left it so far.
func (w *Worker) sessionState(run string) (json.RawMessage, error) {
	r := w.run(run)
	s, err := r.snapshot(w.lifetime)
	if err != nil {
		return nil, err
	}
	history, err := w.sessionSummary(r, &s)
	return s.SessionState(history), err
}

// deliverResult gives a result to a call that waits for something outside its run: an event or a sub-agent.
func (w *Worker) deliverResult(ctx context.Context, run string, result events.ToolResult) error {
	r := w.run(run)
	r.invalidate()
	s, err := r.read(ctx)
	if errors.Is(err, bus.ErrUnknownRun) {
		return nil
	}
	if err != nil {
		return err
	}
	limit, err := w.maxToolOutput(ctx, s.Spec)
	if err != nil {
		return err
	}
	_, _, err = r.advance(ctx, func(s *loop.State, _ time.Time) loop.Decision { return loop.DecideResult(s, result, limit) })
	return err
}

// maxToolOutput returns that limit of a pinned agent. There is none if the agent is lost, since the run's next hand-off aborts it.
func (w *Worker) maxToolOutput(ctx context.Context, spec string) (int, error) {
	agent, err := w.pins.load(ctx, spec)
	switch {
	case errors.Is(err, bus.ErrUnreadable):
		return math.MaxInt, nil
	case err != nil:
		return 0, err
	}
	return agent.MaxToolOutput, nil
}

// heldSlot is a ticket that a worker holds for a run. The zero value is none.
//
// An agent's max_running is the most tickets that its consumer leaves unacknowledged. So a slot
// is a ticket in some worker's hands, and a crash frees it.
type heldSlot struct {
	run    string
	ticket uint64
}

func (w *Worker) needsSlot(q bus.Queued) bool {
	agent, _ := w.config.Catalog.agent(q.Ref.Agent)
	return agent.MaxRunning > 0 && q.Refused == ""
}

// onTicket gives a run its slot, and keeps the ticket until the run ends or waits.
func (w *Worker) onTicket(d bus.Delivery) error {
	ref := bus.ReadTicket(d.Msg)
	moved, unsubscribe, err := w.watchLog(ref.Run)
	if err != nil {
		return err
	}
	defer unsubscribe()

	r, woken := w.run(ref.Run), false
	for {
		r.invalidate()
		next, _, err := w.advanceWithRetry(w.accepting, r, func(s *loop.State, _ time.Time) loop.Decision { return loop.DecideTicket(s, d.Seq) })
		unstarted := errors.Is(err, bus.ErrUnknownRun)
		switch {
		case unstarted && woken:
			return nil // Its prompt is gone.
		case unstarted:
			woken = true
			if err := w.wakeSession(ref, wake{held: heldSlot{ref.Run, d.Seq}}); err != nil {
				return err
			}
			continue
		case err != nil || next != (loop.HoldTicket{}):
			return w.abortIfPermanent(ref.Run, err)
		}
		select {
		case <-moved:
		case <-time.After(time.Second): // A subscription can lose an event.
		case <-w.accepting.Done():
			return bus.ErrElsewhere
		}
	}
}

// watchLog returns a channel that is ready once a run's log has grown.
func (w *Worker) watchLog(run string) (moved <-chan struct{}, unsubscribe func(), err error) {
	signal := make(chan struct{}, 1)
	sub, err := w.bus.Runs.OnEvent(run, func() {
		select {
		case signal <- struct{}{}:
		default:
		}
	})
	return signal, func() { _ = sub.Unsubscribe() }, err
}
