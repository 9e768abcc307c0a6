package notify

import (
	"container/heap"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

const (
	// maxInFlight is how many requests an endpoint is sent at a time.
	maxInFlight = 8
	// The pause after a failure doubles from firstPause up to longestPause.
	firstPause   = time.Second
	longestPause = time.Hour
	// saveTimeout bounds the storing of an attempt's outcome.
	saveTimeout = 2 * time.Second
)

// sender is one endpoint's schedule. It is a cache of the bucket, so a delivery that waits costs
// an entry in a heap, and no goroutine or timer.
type sender struct {
	*worker
	queue queue
	// revision is how far the bucket has been read.
	revision uint64
	// inFlight has a key for each run with an attempt under way, and under it the run's other
	// attempts that are due. A run's events so arrive in order, unless one fails.
	inFlight map[string][]attempt
	// retryAfter is the time before which the endpoint has asked to be sent nothing.
	retryAfter time.Time
}

// outcome says that a run's attempt has ended. err is that of the store, and not of the endpoint.
type outcome struct {
	run string
	err error
}

// sendLoop makes each attempt when it is due, until ctx ends or the store fails.
func (w *worker) sendLoop(ctx context.Context) error {
	s := &sender{worker: w, inFlight: map[string][]attempt{}}
	outcomes := make(chan outcome, maxInFlight)
	var attempts sync.WaitGroup
	defer attempts.Wait()
	for {
		if err := s.readChanges(ctx); err != nil {
			return err
		}
		for _, a := range s.takeDue(time.Now()) {
			attempts.Go(func() { outcomes <- outcome{a.run, w.try(ctx, a)} })
		}
		select {
		case <-ctx.Done():
			return nil
		case <-w.collected:
		case <-time.After(pollEvery):
		case ended := <-outcomes:
			if ended.err != nil {
				return ended.err
			}
			for _, a := range s.inFlight[ended.run] {
				heap.Push(&s.queue, a)
			}
			delete(s.inFlight, ended.run)
		}
	}
}

// readChanges schedules each delivery that has been written since it last looked. An entry that
// such a write replaces stays in the queue, and comes to nothing when it is due.
func (s *sender) readChanges(ctx context.Context) error {
	for change, err := range s.store.OutgoingChanges(ctx, s.name, s.revision) {
		if err != nil {
			return err
		}
		s.revision = change.Revision
		d := change.Value
		if change.Removed || d.Failed() {
			continue
		}
		if d.Forced || d.RetryAfter.After(s.retryAfter) {
			s.retryAfter = d.RetryAfter
		}
		heap.Push(&s.queue, attempt{due: d.Due, run: d.Run, id: d.ID, revision: change.Revision})
	}
	return nil
}

// takeDue returns the attempts to begin now, and counts them as in flight.
func (s *sender) takeDue(now time.Time) (due []attempt) {
	if now.Before(s.retryAfter) {
		return nil
	}
	for len(s.inFlight) < maxInFlight && len(s.queue) > 0 && !s.queue[0].due.After(now) {
		a := heap.Pop(&s.queue).(attempt)
		if behind, busy := s.inFlight[a.run]; busy {
			s.inFlight[a.run] = append(behind, a)
			continue
		}
		s.inFlight[a.run], due = nil, append(due, a)
	}
	return due
}

// try makes an attempt and stores its outcome, unless the delivery has changed since it was scheduled.
func (w *worker) try(ctx context.Context, a attempt) error {
	d, err := w.store.Outgoing(ctx, w.name, a.run, a.id)
	if errors.Is(err, bus.ErrNotFound) || err == nil && d.Revision != a.revision {
		return nil
	}
	if err != nil {
		return err
	}
	event, err := w.eventOf(ctx, d)
	if errors.Is(err, bus.ErrNotFound) { // Its run has been erased.
		return ignoreConflict(w.store.RemoveOutgoing(ctx, d))
	}
	if err != nil {
		return err
	}
	failed := w.post(ctx, d.ID, event)
	if failed != nil && ctx.Err() != nil {
		return nil // It was cut short here, which is no failure of the endpoint's.
	}
	// A stop must not lose an answer that has come, or the event would be sent again.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), saveTimeout)
	defer cancel()
	if failed == nil {
		return ignoreConflict(w.store.RemoveOutgoing(ctx, d))
	}
	reschedule(&d, failed, time.Now())
	switch {
	case d.Failed():
		w.log.Error("a delivery has failed; kctl deliveries retry sends it again", "id", d.ID, "run", d.Run, "error", d.LastError)
	case d.Attempts == 1:
		w.log.Warn("a delivery did not arrive, and will be tried again", "id", d.ID, "run", d.Run, "error", d.LastError)
	}
	return ignoreConflict(w.store.SaveOutgoing(ctx, d))
}

// eventOf reads a delivery's event, or returns [bus.ErrNotFound].
func (w *worker) eventOf(ctx context.Context, d kv.Outgoing) (events.Event, error) {
	b := w.opts.Bus
	msg, err := b.Streams.At(ctx, bus.RunStream, d.Seq)
	if errors.Is(err, bus.ErrNotFound) {
		return w.sealedEventOf(ctx, d)
	}
	if err != nil {
		return events.Event{}, err
	}
	rec, err := b.Runs.Decode(ctx, msg)
	if errors.Is(err, bus.ErrUnreadable) || !msg.Time.Equal(d.Time) { // After a power cut, another has its sequence.
		return events.Event{}, bus.ErrNotFound
	}
	return rec.Event, err
}

func (w *worker) sealedEventOf(ctx context.Context, d kv.Outgoing) (events.Event, error) {
	for rec, err := range w.opts.Bus.Runs.Log(ctx, d.Run, bus.Record{}) {
		if err != nil || rec.Seq == d.Seq && rec.Event.Type() == d.Type {
			return rec.Event, err
		}
	}
	return events.Event{}, bus.ErrNotFound
}

// reschedule records a failed attempt in a delivery, and gives it the time of the next, if there is one.
func reschedule(d *kv.Outgoing, failed *failure, now time.Time) {
	d.Attempts++
	d.LastError, d.Forced, d.RetryAfter = text.Line(failed.reason, 300), false, time.Time{}
	left := d.Deadline.Sub(now)
	if failed.permanent || left <= 0 {
		d.Fail(d.LastError)
		return
	}
	pause := min(firstPause<<min(d.Attempts-1, 20), longestPause)
	pause += rand.N(pause / 4) // Deliveries that failed together do not all come back together.
	d.Due = now.Add(min(max(pause, failed.retryAfter), left))
	if failed.retryAfter > 0 {
		d.RetryAfter = now.Add(min(failed.retryAfter, left))
	}
}

// attempt is one revision of a delivery, and when it is due.
type attempt struct {
	due      time.Time
	run, id  string
	revision uint64
}

// queue is a [heap.Interface] with the earliest attempt first.
type queue []attempt

func (q queue) Len() int      { return len(q) }
func (q queue) Swap(i, j int) { q[i], q[j] = q[j], q[i] }
func (q queue) Less(i, j int) bool {
	return q[i].due.Before(q[j].due) || q[i].due.Equal(q[j].due) && q[i].revision < q[j].revision
}

func (q *queue) Push(a any) { *q = append(*q, a.(attempt)) }
func (q *queue) Pop() any {
	last := (*q)[len(*q)-1]
	*q = (*q)[:len(*q)-1]
	return last
}
