package doors

import (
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
		if err := track(ctx, c, run, passOn(from, yield)); err != nil {
			yield(Update{}, err)
		}
	}
}

// FollowOpenPauses is [Follow] without the pauses that are over by the time they are reached. It is for a
// protocol that reports a run's state, and so must not tell a repeated request that the run still waits.
func FollowOpenPauses(ctx context.Context, c *auth.Client, run string, from From) iter.Seq2[Update, error] {
	return func(yield func(Update, error) bool) {
		for u, err := range Follow(ctx, c, run, from) {
			if u.Kind == Paused {
				var now Snapshot
				now, err = Look(ctx, c, run)
				if err == nil && u.At < now.From.Settled {
					continue
				}
			}
			if !yield(u, err) || err != nil {
				return
			}
		}
	}
}

// Replay yields what [Follow] would of a run so far, and does not wait for more.
func Replay(ctx context.Context, c *auth.Client, run string, from From) iter.Seq2[Update, error] {
	return func(yield func(Update, error) bool) {
		if _, err := replay(ctx, c, run, passOn(from, yield)); err != nil {
			yield(Update{}, err)
		}
	}
}

// visitor is called after each event of a run, and after each change to what its sub-agents wait for,
// until it returns false. changed says that a pause may have begun or ended.
type visitor func(t *tracker, updates []Update, changed bool) bool

func (visit visitor) after(t *tracker, e events.Event) bool {
	was := t.changed
	updates := t.apply(e)
	return visit(t, updates, t.changed != was)
}

// passOn yields the updates after a position, and adds the pauses.
func passOn(from From, yield func(Update, error) bool) visitor {
	var before events.Usage
	return func(t *tracker, updates []Update, changed bool) bool {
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
			more := yield(u, nil)
			if !more || u.Kind == Ended {
				return false
			}
		}
		return true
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

// track follows a run and its sub-agents for a visitor.
func track(ctx context.Context, c *auth.Client, run string, visit visitor) error {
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
			more = visit.after(t, r.event)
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

// replay is [track] for what is stored of a run so far.
func replay(ctx context.Context, c *auth.Client, run string, visit visitor) (*tracker, error) {
	t := &tracker{}
	for e, err := range stored(ctx, c, run) {
		if err != nil {
			return nil, err
		}
		more := visit.after(t, e)
		if !more {
			return t, nil
		}
	}
	changed := false
	for _, call := range t.children() {
		child, err := Look(ctx, c, call.child)
		if err != nil && !errors.Is(err, keel.ErrUnknownRun) {
			return nil, err
		}
		call.childWaits, changed = child.allWaits, changed || child.Waits != nil
	}
	visit(t, nil, changed)
	return t, nil
}

// stored yields what [auth.Client.Follow] would of a run so far. For a prompt that has
// joined another run, that is its own start and then the other's events from there on.
func stored(ctx context.Context, c *auth.Client, run string) iter.Seq2[events.Event, error] {
	return func(yield func(events.Event, error) bool) {
		joined := ""
		for e, err := range c.Replay(ctx, run) {
			if !yield(e, err) {
				return
			}
			if started, _ := e.Data.(events.RunStarted); started.Joined != "" {
				joined = started.Joined
				break
			}
		}
		if joined == "" {
			return
		}
		reached := false
		for e, err := range c.Replay(ctx, joined) {
			steered, _ := e.Data.(events.RunSteered)
			reached = reached || steered.Run == run
			if !reached && err == nil {
				continue
			}
			if !yield(e, err) {
				return
			}
		}
	}
}
