package agents

import (
	"errors"
	"math"
	"slices"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// recovery deals with a store that has lost writes. Nothing here runs on a prompt's way.
//
// Streams are flushed separately, so a power cut can leave a message acknowledged whose
// consequence is gone: a run's next event, its timer, a session's turn. No redelivery will ever
// come for that. So each time that its worker has connected, it looks for such runs.
// It restores what can be made again from the log, and aborts a run whose log has lost events.
type recovery struct{ w *Worker }

// errLostEvents is why a run is aborted whose queue has got further than its log.
var errLostEvents = errors.New("the store has lost its latest events, as a power cut can")

// run checks the store once after each connection, until the worker stops.
func (rc recovery) run() {
	w := rc.w
	var checked time.Time
	for w.accepting.Err() == nil {
		if connected := w.connection.since(); connected != checked {
			err := rc.checkStore()
			if err == nil {
				checked = connected
			} else if w.accepting.Err() == nil {
				w.log.Warn("cannot look for what the store has lost, and will try again", "error", err)
			}
		}
		_ = bus.Pause(w.accepting, 2*bus.AckWait)
	}
}

func (rc recovery) checkStore() error {
	w := rc.w
	if err := w.store.ReportLosses(w.accepting); err != nil {
		return err
	}
	// To list every unended run, the server would stop its writes for seconds in a large store. But
	// one that has lost something has its prompt, is a long run, descends from either, or was at work lately.
	recent, err := w.bus.Runs.Recent(w.accepting)
	if err != nil {
		return err
	}
	// Redeliveries come first, and leave less to look at.
	if err := bus.Pause(w.accepting, bus.AckWait+time.Second); err != nil {
		return err
	}
	prompted, err := rc.wakeSessions()
	if err != nil {
		return err
	}
	long, epoch, err := rc.longRunsAtRisk()
	if err != nil {
		return err
	}
	runs := slices.Compact(slices.Sorted(slices.Values(append(recent, prompted...))))
	for _, record := range long { // Their order is about that of the archive.
		runs = append(runs, record.Ref.Run)
	}
	if err := rc.checkUntilSettled(runs); err != nil || len(long) == 0 {
		return err
	}
	for _, record := range long {
		if err := rc.closeIfEnded(record); err != nil {
			return err
		}
	}
	return w.store.SaveChecked(w.accepting, epoch)
}

// longRunsAtRisk returns the runs that have outlasted their prompts. They may be 100,000, and
// sealed, so it returns none if they have been checked in the store's present epoch.
func (rc recovery) longRunsAtRisk() (runs []bus.LongRun, epoch string, err error) {
	w := rc.w
	epoch, err = w.bus.Damage.Epoch(w.accepting)
	if err != nil || epoch == "" {
		return nil, "", err
	}
	if checked, err := w.store.Checked(w.accepting, epoch); checked || err != nil {
		return nil, "", err
	}
	for record, err := range w.bus.Inbox.LongRuns(w.accepting, 0) {
		if err != nil {
			return nil, "", err
		}
		runs = append(runs, record)
	}
	return runs, epoch, nil
}

// closeIfEnded does again what follows a long run's end, since the store may have lost it: its
// session's turn, and the removal of its record.
func (rc recovery) closeIfEnded(record bus.LongRun) error {
	w := rc.w
	defer rc.throttle(time.Now())
	last, err := w.bus.Runs.LastEvent(w.accepting, record.Ref.Run)
	switch {
	case errors.Is(err, bus.ErrNotFound):
	case err != nil, last.Event.Type() != events.TypeRunEnded:
		return err
	default:
		if err := w.wakeSession(record.Ref, wake{}); err != nil && !errors.Is(err, bus.ErrElsewhere) {
			return err
		}
	}
	return w.bus.Inbox.RemoveLongRun(w.lifetime, record.Ref.Run, record.Seq)
}

// checkUntilSettled checks runs. One can be judged only once its queues are done with it, so
// those at work are checked again.
func (rc recovery) checkUntilSettled(runs []string) (err error) {
	w, firstSeen := rc.w, map[string]uint64{}
	for pause := time.Second; ; pause = min(2*pause, time.Minute) {
		runs, err = rc.checkRuns(runs, firstSeen)
		if err != nil || len(runs) == 0 {
			return err
		}
		if err := bus.Pause(w.accepting, pause); err != nil {
			return err
		}
	}
}

// wakeSessions wakes each session with a prompt that will not be delivered again, and returns the runs of all prompts.
func (rc recovery) wakeSessions() (runs []string, _ error) {
	w, acked, woken := rc.w, rc.newWatermarks(), map[string]bool{}
	for q, err := range w.bus.Inbox.List(w.accepting, "", 0) {
		if err != nil {
			return nil, err
		}
		runs = append(runs, q.Ref.Run)
		w.sweeper.watch(q.Seq) // The worker that started or passed it may be gone, and its note with it.
		if woken[q.Subject()] {
			continue
		}
		done, err := acked.covers(bus.Prompts(q.Ref.Agent), q.Seq)
		switch {
		case err != nil, !done:
		case q.NeedsRouting():
			err = w.bus.Inbox.Route(w.lifetime, q)
		default:
			began := time.Now()
			woken[q.Subject()] = true
			err = w.wakeSession(q.Ref, wake{})
			rc.throttle(began)
		}
		if err != nil && !errors.Is(err, bus.ErrElsewhere) {
			return nil, err
		}
	}
	return runs, nil
}

// checkRuns checks runs and their sub-agents, and returns those that cannot be judged yet.
// firstSeen has the sequence at which each run's log ended when it was first checked.
func (rc recovery) checkRuns(runs []string, firstSeen map[string]uint64) (again []string, _ error) {
	acked := rc.newWatermarks()
	for ; len(runs) > 0; runs = runs[1:] {
		began := time.Now()
		r, err := rc.load(runs[0])
		if err != nil {
			return nil, err
		}
		if firstSeen[r.id] == 0 {
			firstSeen[r.id] = r.last.Seq
			for _, c := range r.state.RunningCalls() {
				if c.ChildRun != "" {
					runs = append(runs, c.ChildRun)
				}
			}
		}
		settled, err := rc.checkRun(r, acked, firstSeen[r.id])
		if err != nil {
			return nil, err
		}
		if !settled {
			again = append(again, r.id)
		}
		rc.throttle(began)
	}
	return again, nil
}

// loadedRun is recovery's own copy of a run, which it can read with no lock.
type loadedRun struct {
	*run
	// seqs is each event's stream sequence, by its number.
	seqs map[int]uint64
}

func (rc recovery) load(id string) (loadedRun, error) {
	r := loadedRun{&run{id: id, bus: rc.w.bus}, map[int]uint64{}}
	for rec, err := range rc.w.bus.Runs.Log(rc.w.accepting, id, bus.Record{}) {
		if err != nil {
			return r, err
		}
		r.apply(rec)
		r.seqs[rec.Event.Sequence.Number] = rec.Seq
	}
	return r, nil
}

// checkRun restores or aborts a run that nothing would ever move. It reports whether all that the
// run was waiting for, when its log ended at firstSeen, is accounted for.
func (rc recovery) checkRun(r loadedRun, acked watermarks, firstSeen uint64) (settled bool, err error) {
	w, s := rc.w, &r.state
	if r.last.Seq == 0 || s.Ended != nil {
		return true, nil
	}
	if s.HasGaps {
		_, err := r.read(w.lifetime) // Reading a log with gaps aborts its run.
		return true, err
	}
	var agent *loop.PinnedAgent
	var lost error
	if s.Spec != "" {
		agent, lost = w.pins.load(w.accepting, s.Spec)
		if lost != nil && !errors.Is(lost, bus.ErrUnreadable) {
			return false, lost
		}
	}
	handoffAcked, err := acked.covers(bus.Handoffs(), r.seqs[s.Handoff])
	if err != nil {
		return false, err
	}
	settled = handoffAcked || r.seqs[s.Handoff] > firstSeen
	for _, c := range callsForWorkers(s, agent) {
		settled = settled && r.seqs[c.Event] > firstSeen
		callAcked, err := acked.covers(bus.ToolCalls(c.Name), r.seqs[c.Event])
		if err != nil {
			return false, err
		}
		if callAcked {
			lost = errLostEvents // A call is acknowledged only once its result is stored.
		}
	}
	if !handoffAcked {
		return settled, nil // A worker has it, or will.
	}
	if lost != nil {
		return rc.abort(r.run, lost)
	}

	// The hand-off was acknowledged, so the loop must have had nothing left to do but wait.
	switch next := loop.Decide(s, loop.Input{Now: time.Now(), Handoff: s.Handoff, Claim: events.Claim{Delivery: math.MaxUint64}, Agent: agent}).(type) {
	case loop.Park:
		return settled, rc.parkAgain(r.run, next)
	case loop.TakeTicket:
		queued, err := w.bus.Queues.HasTicket(w.accepting, s.First.Ref)
		if !queued && err == nil {
			err = w.dispatcher.TakeTicket(w.lifetime, s.First.Ref, time.Now().Format(time.RFC3339))
		}
		return settled, err
	case loop.LoadAgent:
		// It has taken no step, which is right only for a sub-agent's run that is queued for a slot.
		queued, err := w.bus.Queues.HasTicket(w.accepting, s.First.Ref)
		if queued || err != nil {
			return settled, err
		}
	}
	return rc.abort(r.run, errLostEvents)
}

// callsForWorkers returns a run's open calls that a tool's queue must end. The agent may be nil.
func callsForWorkers(s *loop.State, agent *loop.PinnedAgent) []loop.RunningCall {
	if agent == nil || s.Cancel != nil {
		return nil
	}
	return slices.DeleteFunc(s.RunningCalls(), func(c loop.RunningCall) bool {
		tool := loop.ToolOf(s, agent, c.Name)
		return tool.InLoop || tool.Client || c.LeftTool
	})
}

// abort winds a run down with an error, unless it has moved since it was read.
func (rc recovery) abort(r *run, why error) (done bool, err error) {
	w := rc.w
	read := r.state.Last.Sequence
	_, s, err := r.advance(w.lifetime, func(s *loop.State, _ time.Time) loop.Decision {
		if s.Last.Sequence != read {
			return loop.Ack{}
		}
		return loop.Abort(why.Error())
	})
	done = s.Cancel != nil && s.Cancel.Damaged
	if done {
		w.bus.Damage.ReportRun(w.lifetime, s.First.Ref, why)
	}
	if errors.Is(err, bus.ErrUnknownRun) {
		return true, nil
	}
	return done, err
}

// parkAgain restores the timers, waits and sub-agents of a waiting run that the store has lost.
func (rc recovery) parkAgain(r *run, all loop.Park) error {
	w := rc.w
	var errs []error
	var lost loop.Park
	for _, t := range all.Timers {
		has, err := w.bus.Queues.HasTimer(w.accepting, bus.Timer{Run: r.id, Number: t.Number})
		errs = append(errs, err)
		if !has {
			lost.Timers = append(lost.Timers, t)
		}
	}
	for _, wait := range all.Waits {
		has, err := w.store.HasWait(w.accepting, wait.Run, wait.CallID)
		errs = append(errs, err)
		if !has {
			lost.Waits = append(lost.Waits, wait)
		}
	}
	for _, watch := range all.Watches {
		has, err := w.store.HasWait(w.accepting, watch.Run, waitFor(watch).CallID)
		errs = append(errs, err)
		if !has {
			lost.Watches = append(lost.Watches, watch)
		}
	}
	for _, first := range all.Children {
		child, err := (&run{id: first.Run, bus: w.bus}).read(w.lifetime)
		switch {
		case errors.Is(err, bus.ErrUnknownRun):
			lost.Children = append(lost.Children, first)
		case err != nil:
			errs = append(errs, err)
		case child.Ended != nil && child.Started.Parent != nil:
			errs = append(errs, w.deliverResult(w.lifetime, r.id, loop.ResultForParent(&child)))
		}
	}
	if err := errors.Join(errs...); err != nil || len(lost.Timers)+len(lost.Waits)+len(lost.Watches)+len(lost.Children) == 0 {
		return err
	}
	// They are also removed once they have done their work, but then the log has grown.
	last, err := w.bus.Runs.LastEvent(w.accepting, r.id)
	if err != nil || last.Seq != r.last.Seq {
		return err
	}
	w.bus.Damage.ReportRun(w.lifetime, r.state.First.Ref, errors.New("the store had lost a timer, a wait or a sub-agent of the run; it is put back"))
	return w.park(r.id, lost)
}

// throttle pauses after a piece of work, so that checking 100,000 waiting runs does not slow the new ones.
func (rc recovery) throttle(began time.Time) {
	_ = bus.Pause(rc.w.accepting, min(4*time.Since(began), 50*time.Millisecond))
}

// watermarks caches, for one pass, the sequence up to which each queue has been acknowledged.
type watermarks struct {
	w       *Worker
	byQueue map[string]uint64
}

func (rc recovery) newWatermarks() watermarks { return watermarks{rc.w, map[string]uint64{}} }

// covers reports whether a queue will never deliver the message at a sequence again.
func (m watermarks) covers(q bus.Queue, seq uint64) (bool, error) {
	if _, known := m.byQueue[q.String()]; !known {
		mark, err := m.w.bus.Queues.Watermark(m.w.accepting, q)
		if err != nil {
			return false, err
		}
		m.byQueue[q.String()] = mark
	}
	return seq <= m.byQueue[q.String()], nil
}
