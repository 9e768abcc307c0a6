package agents

import (
	"errors"
	"math"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// Streams are flushed apart, so a power cut can leave a message acknowledged whose
// consequence is gone: a run's next event, its timer, a session's turn. No delivery
// will ever come for it. A worker looks for those each time that it has connected.

// errBehind is why a run is given up whose queue has got further than its log.
var errBehind = errors.New("the store has lost its latest events, as a power cut can")

func (w *Worker) keepMending() {
	var mended time.Time
	for w.taking.Err() == nil {
		if linked := w.link.since(); linked != mended {
			if err := w.mend(); err == nil {
				mended = linked
			} else if w.taking.Err() == nil {
				w.log.Warn("cannot look for what the store has lost, and will try again", "error", err)
			}
		}
		_ = bus.Pause(w.taking, 2*bus.AckWait)
	}
}

func (w *Worker) mend() error {
	if err := w.store.ReportLosses(w.taking); err != nil {
		return err
	}
	// To list every unended run, the server would stop its writes for seconds in a large store. But
	// one that has lost something has its prompt, descends from one that has, or was at work lately.
	runs, err := w.bus.Runs.Recent(w.taking)
	if err != nil {
		return err
	}
	// Deliveries come first, and leave less to look at.
	if err := bus.Pause(w.taking, bus.AckWait+time.Second); err != nil {
		return err
	}
	prompted, err := w.wakeAll()
	runs = slices.Compact(slices.Sorted(slices.Values(append(runs, prompted...))))
	// A run can be judged only once its queue is done with it, so those at work are looked at again.
	firstSeen := map[string]uint64{}
	for pause := time.Second; err == nil && len(runs) > 0; pause = min(2*pause, time.Minute) {
		done, again := floors{worker: w, byQueue: map[string]uint64{}}, []string(nil)
		for ; err == nil && len(runs) > 0; runs = runs[1:] {
			began, settled, isNew := time.Now(), false, firstSeen[runs[0]] == 0
			r := &run{id: runs[0], bus: w.bus} // Its own copy, so that it can be looked at with no lock.
			if settled, err = w.mendRun(r, &done, firstSeen); !settled {
				again = append(again, r.id)
			}
			for _, c := range r.state.step.calls {
				if isNew && c.release != nil && c.release.ChildRun != "" && c.result == nil {
					runs = append(runs, c.release.ChildRun)
				}
			}
			w.makeWay(began)
		}
		if runs = again; err == nil && len(runs) > 0 {
			err = bus.Pause(w.taking, pause)
		}
	}
	return err
}

// makeWay rests after a piece of mending, so that a look at 100,000 waiting runs does not slow the new ones.
func (w *Worker) makeWay(began time.Time) {
	_ = bus.Pause(w.taking, min(4*time.Since(began), 50*time.Millisecond))
}

// floors is how far each queue was done when it was first asked.
type floors struct {
	worker  *Worker
	byQueue map[string]uint64
	err     error
}

func (f *floors) passed(q bus.Queue, seq uint64) bool {
	floor, known := f.byQueue[q.String()]
	if !known && f.err == nil {
		floor, f.err = f.worker.bus.Queues.Watermark(f.worker.taking, q)
		f.byQueue[q.String()] = floor
	}
	return seq <= floor
}

// wakeAll wakes each session with a prompt that will not be delivered again, and returns the runs of all prompts.
func (w *Worker) wakeAll() (runs []string, _ error) {
	done, woken := floors{worker: w, byQueue: map[string]uint64{}}, map[string]bool{}
	for q, err := range w.bus.Inbox.List(w.taking, "", 0) {
		switch runs = append(runs, q.Ref.Run); {
		case err != nil, woken[q.Subject()], !done.passed(bus.Prompts(q.Ref.Agent), q.Seq):
		case q.NeedsRouting():
			err = w.bus.Inbox.Route(w.life, q)
		default:
			began := time.Now()
			woken[q.Subject()], err = true, w.wake(q.Ref, place{})
			w.makeWay(began)
		}
		if err != nil && !errors.Is(err, bus.ErrElsewhere) {
			return nil, err
		}
	}
	return runs, done.err
}

// mendRun reports whether all that the run was waiting for, when it was first seen, is accounted for.
func (w *Worker) mendRun(r *run, done *floors, firstSeen map[string]uint64) (settled bool, err error) {
	id, seqs := r.id, map[int]uint64{}
	for rec, err := range w.bus.Runs.Log(w.taking, id, bus.Record{}) {
		if err != nil {
			return false, err
		}
		r.apply(rec)
		seqs[rec.Event.Sequence.Number] = rec.Seq
	}
	s := &r.state
	if firstSeen[id] == 0 {
		firstSeen[id] = r.last.Seq
	}
	if r.last.Seq == 0 || s.ended != nil {
		return true, nil
	}
	if s.gapped {
		_, err := r.read(w.life)
		return true, err
	}

	var agent *pinned
	if s.spec != "" {
		if agent, err = w.pins.load(w.taking, s.spec); err != nil && !errors.Is(err, bus.ErrUnreadable) {
			return false, err
		}
	}
	handed := done.passed(bus.Handoffs(), seqs[s.handoff])
	lost := err
	settled = handed || seqs[s.handoff] > firstSeen[id]
	for _, c := range s.step.calls {
		if agent != nil && s.cancel == nil && c.release != nil && c.result == nil && !agent.inLoop(c.Name) {
			if settled = settled && seqs[c.event] > firstSeen[id]; done.passed(bus.ToolCalls(c.Name), seqs[c.event]) {
				lost = errBehind
			}
		}
	}
	switch {
	case done.err != nil || !handed:
		return settled, done.err
	case lost != nil:
		return w.giveUp(r, lost)
	}
	switch next := s.decide(input{now: time.Now(), handoff: s.handoff, claim: events.Claim{Delivery: math.MaxUint64}, agent: agent}).(type) {
	case park:
		return settled, w.parkAgain(r, next)
	case queue:
		inLine, err := w.bus.Queues.HasTicket(w.taking, s.first.Ref)
		if !inLine && err == nil {
			err = w.bus.Queues.TakeTicket(w.life, s.first.Ref, time.Now().Format(time.RFC3339))
		}
		return settled, err
	case loadAgent:
		// It has taken no step, which is right only for a sub-agent's run that is in line for a place.
		if inLine, err := w.bus.Queues.HasTicket(w.taking, s.first.Ref); inLine || err != nil {
			return settled, err
		}
	}
	return w.giveUp(r, errBehind)
}

func (p *pinned) inLoop(name string) bool {
	tool, _ := p.tool(name)
	return tool.InLoop
}

// giveUp winds a run down, unless it has moved since it was read.
func (w *Worker) giveUp(r *run, why error) (done bool, err error) {
	read := r.state.last.Sequence
	_, s, err := r.advance(w.life, func(s *state, _ time.Time) decision {
		if s.last.Sequence != read {
			return rest{}
		}
		return giveUpFor(why.Error())
	})
	if done = s.cancel != nil && s.cancel.Damaged; done {
		w.bus.Damage.ReportRun(w.life, s.first.Ref, why)
	}
	if errors.Is(err, bus.ErrUnknownRun) {
		return true, nil
	}
	return done, err
}

// parkAgain puts back what a waiting run needs to come back, and has lost.
func (w *Worker) parkAgain(r *run, all park) error {
	var errs []error
	var lost park
	for _, t := range all.timers {
		has, err := w.bus.Queues.HasTimer(w.taking, bus.Timer{Run: r.id, Number: t.number})
		if errs = append(errs, err); !has {
			lost.timers = append(lost.timers, t)
		}
	}
	for _, wait := range all.waits {
		has, err := w.store.HasWait(w.taking, wait.Run, wait.CallID)
		if errs = append(errs, err); !has {
			lost.waits = append(lost.waits, wait)
		}
	}
	for _, first := range all.children {
		switch child, err := (&run{id: first.Run, bus: w.bus}).read(w.life); {
		case errors.Is(err, bus.ErrUnknownRun):
			lost.children = append(lost.children, first)
		case err != nil:
			errs = append(errs, err)
		case child.ended != nil && child.started.Parent != nil:
			errs = append(errs, w.answerCall(w.life, r.id, child.report()))
		}
	}
	if err := errors.Join(errs...); err != nil || len(lost.timers)+len(lost.waits)+len(lost.children) == 0 {
		return err
	}
	// They also go once they have done their work, but then the log has grown.
	if last, err := w.bus.Runs.LastEvent(w.taking, r.id); err != nil || last.Seq != r.last.Seq {
		return err
	}
	w.bus.Damage.ReportRun(w.life, r.state.first.Ref, errors.New("the store had lost a timer, a wait or a sub-agent of the run; it is put back"))
	return w.park(r.id, lost)
}
