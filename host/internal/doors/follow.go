package doors

import (
	"bytes"
	"context"
	"errors"
	"io"
	"iter"
	"sync"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
)

// Follow yields a run's updates from a position, and waits for those to come. It goes on after [Paused],
// and ends with [Ended] or an error. A later reader gets the same text at the same offsets, though in other
// pieces, and without the text that was made void. A sub-agent's pause is yielded only while it lasts.
func Follow(ctx context.Context, c *auth.Client, run string, from From) iter.Seq2[Update, error] {
	return func(yield func(Update, error) bool) {
		var before events.Usage
		err := track(ctx, c, run, func(t *tracker, updates []Update, changed bool) bool {
			if t.number <= from.After {
				before = t.usage
			}
			// Only [Settle] makes the two equal, for a run that is to pause again if its sub-agent does.
			isNew := t.number > from.After || from.After == from.Settled
			if waits := t.waits(); changed && waits != nil && isNew && t.number >= from.Settled {
				updates = append(updates, Update{Kind: Paused, At: t.number, Time: t.time, Waits: waits})
			}
			for _, u := range updates {
				if u.Kind == Paused || u.Kind == Ended {
					u.Usage = minus(t.usage, before)
				} else if t.number <= from.After {
					continue
				}
				if !yield(u, nil) || u.Kind == Ended {
					return false
				}
			}
			return true
		})
		if err != nil {
			yield(Update{}, err)
		}
	}
}

func minus(u, v events.Usage) events.Usage {
	u.Input, u.Output, u.Cached, u.CacheWrite = u.Input-v.Input, u.Output-v.Output, u.Cached-v.Cached, u.CacheWrite-v.CacheWrite
	u.Dollars -= v.Dollars
	return u
}

// report is what one of [track]'s readers has found: the run's next event, what a sub-agent now waits for, or an error.
type report struct {
	event events.Event
	child *trackedCall
	waits []Wait
	err   error
}

// track follows a run and its sub-agents, and calls visit after each event and each change to what those
// wait for, until it returns false. changed says that a pause may have begun or ended.
func track(ctx context.Context, c *auth.Client, run string, visit func(t *tracker, updates []Update, changed bool) bool) error {
	var readers sync.WaitGroup
	defer readers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	reports := make(chan report)
	send := func(r report) bool {
		select {
		case reports <- r:
			return true
		case <-ctx.Done():
			return false
		}
	}
	readers.Go(func() {
		for e, err := range c.Follow(ctx, run) {
			if !send(report{event: e, err: err}) {
				return
			}
		}
		send(report{err: io.ErrUnexpectedEOF}) // Every visit stops at run.ended.
	})

	t, watched := &tracker{}, map[*trackedCall]bool{}
	for more := true; more; {
		var r report
		select {
		case r = <-reports:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		switch {
		case r.err != nil:
			return r.err
		case r.child != nil:
			r.child.childWaits = r.waits
			more = visit(t, nil, r.child.state == parked)
		default:
			was := t.changed
			updates := t.apply(r.event)
			more = visit(t, updates, t.changed != was)
		}
		for _, call := range t.children() {
			if !watched[call] {
				watched[call] = true
				readers.Go(func() { watchChild(ctx, c, call, send) })
			}
		}
	}
	return nil
}

// watchChild reports what a sub-agent waits for, from now until it ends. It reads only the call's run.
func watchChild(ctx context.Context, c *auth.Client, call *trackedCall, send func(report) bool) {
	now, err := Look(ctx, c, call.child)
	// It starts just after its call is logged. If it has been deleted, the run's own end stops this.
	for pause := time.Millisecond; errors.Is(err, keel.ErrUnknownRun); pause = min(2*pause, time.Second) {
		if bus.Pause(ctx, pause) != nil {
			return
		}
		now, err = Look(ctx, c, call.child)
	}
	if err == nil && now.End == nil {
		paused := false
		err = track(ctx, c, call.child, func(t *tracker, _ []Update, changed bool) bool {
			waits := t.allWaits()
			if changed && t.number >= now.From.Settled && (paused || waits != nil) {
				paused = waits != nil
				send(report{child: call, waits: waits})
			}
			return !t.stopping
		})
	}
	if err != nil {
		send(report{err: err})
	}
}

// Snapshot is a run at one moment.
type Snapshot struct {
	events.Ref
	Input  string
	Status events.Status
	// At and Time are those of its latest event.
	At   int
	Time time.Time
	// Text is what the model has said so far, with a blank line between steps, and without what was made void.
	Text string
	// Waits is set while it is paused, and End once it has ended.
	Waits []Wait
	End   *events.RunEnded
	// From has [Follow] replay the run from its start, but for the pauses that are over.
	From From

	allWaits []Wait
}

// Look returns a run as it is now, and does not wait. It may return [keel.ErrUnknownRun].
func Look(ctx context.Context, c *auth.Client, run string) (Snapshot, error) {
	s, t := Snapshot{Status: events.StatusRunning}, &tracker{}
	var said Transcript
	for e, err := range c.Replay(ctx, run) {
		if err != nil {
			return Snapshot{}, err
		}
		for _, u := range t.apply(e) {
			said.Add(u)
			switch u.Kind {
			case Started:
				s.Ref, s.Input = u.Ref, u.Input
			case Ended:
				s.Status, s.End = u.End.Status, &u.End
			}
		}
	}
	if t.number == 0 {
		queued, err := c.Run(ctx, run)
		ref := events.Ref{Agent: queued.Agent, Session: queued.Session, Run: run, Owner: queued.Caller.Owner()}
		return Snapshot{Ref: ref, Input: queued.Input, Status: events.StatusQueued, Time: queued.Time}, err
	}
	for _, call := range t.children() {
		child, err := Look(ctx, c, call.child)
		if err != nil && !errors.Is(err, keel.ErrUnknownRun) {
			return Snapshot{}, err
		}
		call.childWaits = child.allWaits
	}
	s.Time, s.Text, s.Waits, s.From = t.time, said.String(), t.waits(), From{Settled: t.changed}
	s.At, s.allWaits = t.number, t.allWaits()
	if s.Waits != nil {
		s.Status = events.StatusWaiting
	}
	return s, nil
}

// Transcript gathers the text of updates, without what they make void. The zero value is empty.
type Transcript struct {
	attempts [][]byte
	// at is that of the last of them.
	at int
}

// Add takes in an update. It ignores all but [Text] and [Void].
func (t *Transcript) Add(u Update) {
	switch {
	case u.Kind == Text && u.At != t.at:
		t.attempts, t.at = append(t.attempts, []byte(u.Text)), u.At
	case u.Kind == Text:
		t.attempts[len(t.attempts)-1] = append(t.attempts[len(t.attempts)-1], u.Text...)
	case u.Kind == Void && u.Of == t.at && t.at != 0:
		t.attempts, t.at = t.attempts[:len(t.attempts)-1], 0
	}
}

// String returns the text, with a blank line between that of two steps.
func (t *Transcript) String() string { return string(bytes.Join(t.attempts, []byte("\n\n"))) }
