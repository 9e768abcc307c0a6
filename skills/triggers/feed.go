package triggers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
)

// streamGrace is how long a user's stream may be gone before Keel stores its
// subjects itself, which would keep the user from creating it again.
const streamGrace = time.Minute

// sink is where a pattern's events go: to a skill, or to waiting runs.
type sink interface {
	// start returns the time of the oldest event that it wants when it is new, or nil for none.
	start(ctx context.Context, t kv.Trigger) (*time.Time, error)
	// refresh is called after events are read, and before they are taken.
	refresh(ctx context.Context) error
	// take deals with an event and counts it, or says how long the event must wait.
	take(ctx context.Context, e *event, p *kv.Progress) (delay time.Duration, err error)
}

// attach finds the trigger's place and makes sure of its consumer.
func (j *job) attach(ctx context.Context, d kv.Definition, to sink) (run func(context.Context) error, err error) {
	t, err := j.update(ctx, d, func(t *kv.Trigger) error { return j.place(ctx, t, to) })
	if err != nil {
		return nil, err
	}
	if !t.StreamLost.IsZero() {
		return nil, fmt.Errorf("the stream %s no longer holds %s; unless a stream does within a minute, Keel stores it in %s",
			t.Place.Stream, t.Subject, bus.EventStream)
	}
	reader, err := j.Bus.Sources.Attach(ctx, kv.TriggerName(j.id), t.Place)
	if err != nil {
		return nil, err
	}
	if t.Type == waitOnType && t.Place.InUserStream() {
		// A stream may allow no more consumers, and the waits under way must still end.
		if err := j.Bus.Sources.Retain(ctx, kv.TriggerName(j.id), t.Place); err != nil {
			j.log.Warn("the stream may drop an event before a run comes to wait for it", "error", err)
		}
	}
	_, err = j.update(ctx, d, func(t *kv.Trigger) error { t.Problem = ""; return nil })
	return func(ctx context.Context) error { return j.feed(ctx, t, reader, to) }, err
}

// place keeps a trigger's place true to its subject and to the stream that now holds it.
func (j *job) place(ctx context.Context, t *kv.Trigger, to sink) error {
	old := t.Place
	source, err := j.Bus.Sources.Find(ctx, t.Subject)
	if errors.Is(err, bus.ErrNotFound) {
		if old.InUserStream() && old.Pattern == t.Subject {
			if t.StreamLost.IsZero() {
				t.StreamLost = time.Now()
			}
			if time.Since(t.StreamLost) < streamGrace {
				return nil
			}
		}
		source, err = j.Bus.Sources.EventSource(ctx, t.Subject, j.Replicas)
	}
	if err != nil {
		return err
	}
	t.StreamLost = time.Time{}

	if old.Stream != "" && old.Pattern != t.Subject {
		if undone, err := j.switchSubject(ctx, t, source); undone || err != nil {
			return err
		}
	}
	holds, err := j.Bus.Sources.Holds(ctx, source, old)
	if err != nil {
		return err
	}
	if holds {
		if old.Pattern == t.Subject {
			return nil
		}
		// The subject was edited. The past of a new one is not wanted, unless it takes in a backlog.
		if bus.Overlap(old.Pattern, t.Subject) {
			for _, err := range j.Bus.Sources.Unread(ctx, old) {
				t.Place.Pattern = t.Subject
				return err
			}
		}
		if t.Place = source.End; !t.SavedAt.IsZero() {
			// Not before the old place, or an event that both subjects match would count twice.
			t.Place, err = j.Bus.Sources.Seek(ctx, source, t.SavedAt)
			if bus.Overlap(old.Pattern, t.Subject) && t.Place.Seq < old.Seq {
				t.Place.Seq, t.Place.Time = old.Seq, old.Time
			}
		}
		return err
	}

	if old.Stream == "" { // It is new, unless its record was lost and its consumer is still there.
		if t.Place, err = j.Bus.Sources.Acknowledged(ctx, kv.TriggerName(j.id), source); !errors.Is(err, bus.ErrNotFound) {
			return err
		}
	}
	if err := j.Bus.Sources.Detach(ctx, kv.TriggerName(j.id), old); err != nil {
		return err
	}
	since := new(old.Time.Add(time.Nanosecond)) // The stream was replaced, or restored.
	if old.Pattern != t.Subject {
		if since, err = to.start(ctx, *t); err != nil {
			return err
		}
	}
	if t.Place = source.End; since != nil {
		t.Place, err = j.Bus.Sources.Seek(ctx, source, *since)
	}
	return err
}

// switchSubject lets a slip in a trigger's subject be undone. It returns to the former place
// if the edit brings that subject back, and otherwise notes a backlog that the edit leaves.
func (j *job) switchSubject(ctx context.Context, t *kv.Trigger, source bus.Source) (undone bool, err error) {
	old := t.Place
	if t.Former.Pattern == t.Subject && t.Former.SameStream(source.End) && time.Now().Before(t.FormerUntil) {
		t.Place, t.Former = t.Former, bus.Place{}
		return true, j.Bus.Sources.Detach(ctx, kv.TriggerName(j.id), old)
	}
	if !bus.Overlap(old.Pattern, t.Subject) && hasBacklog(ctx, j.Bus, old) {
		t.Former, t.FormerUntil = old, time.Now().Add(keepRemoved)
		j.log.Warn("the trigger's subject was changed with events waiting; to keep them, change it back within 5 minutes", "was", old.Pattern)
	}
	return false, nil
}

// hasBacklog is false for a stream that cannot be read, as it may be gone.
func hasBacklog(ctx context.Context, b *bus.Bus, at bus.Place) bool {
	for _, err := range b.Sources.Unread(ctx, at) {
		return err == nil
	}
	return false
}

// feed passes events to a sink until the trigger changes or something fails.
func (j *job) feed(ctx context.Context, t kv.Trigger, reader *bus.Reader, to sink) (err error) {
	ctx, endPull := context.WithCancel(ctx)
	defer endPull()
	var backlog []bus.Msg
	for {
		if len(backlog) == 0 {
			if backlog, err = reader.Next(ctx); err != nil {
				return err
			}
		}
		// Read after the events, so that an edit or a pause applies to all that were published after it.
		if t, err = j.advance(ctx, t, t.Progress); err != nil {
			return err
		}
		if err := to.refresh(ctx); err != nil {
			return err
		}
		progress, delay := t.Progress, poll
		var failed error
		if !t.Paused {
			backlog, delay, failed = pass(ctx, backlog, to, &progress)
		}
		if progress != t.Progress {
			if t, err = j.advance(ctx, t, progress); err != nil {
				return err
			}
		}
		reader.Ack(t.Place)
		if err := cmp.Or(failed, bus.Pause(ctx, min(delay, poll))); err != nil {
			return err
		}
	}
}

// pass gives a sink as many events as it takes in a short while, and returns the rest.
func pass(ctx context.Context, msgs []bus.Msg, to sink, p *kv.Progress) (rest []bus.Msg, delay time.Duration, err error) {
	for began := time.Now(); len(msgs) > 0 && time.Since(began) < poll; msgs = msgs[1:] {
		msg := msgs[0]
		if delay, err = to.take(ctx, readEvent(p.Place.Stream, msg), p); delay > 0 || err != nil {
			break
		}
		p.Place.Seq, p.Place.Time = msg.Seq, msg.Time
	}
	return msgs, delay, err
}
