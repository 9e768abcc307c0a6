package triggers

import (
	"context"
	"errors"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills/triggers/internal/source"
)

// locate keeps a trigger's position true to its subject, and to the stream that now holds that.
func (j *job) locate(ctx context.Context, t *kv.Trigger, to sink) error {
	old := t.Position
	src, err := source.Find(ctx, j.Bus, t.Subject)
	if errors.Is(err, bus.ErrNotFound) {
		if source.InUserStream(old) && old.Pattern == t.Subject {
			if t.StreamLost.IsZero() {
				t.StreamLost = time.Now()
			}
			if time.Since(t.StreamLost) < streamGrace {
				return nil
			}
		}
		src, err = source.InEventStream(ctx, j.Bus, t.Subject, j.Replicas)
	}
	if err != nil {
		return err
	}
	t.StreamLost = time.Time{}

	if old.Stream != "" && old.Pattern != t.Subject {
		undone, err := j.switchSubject(ctx, t, src)
		if undone || err != nil {
			return err
		}
	}
	holds, err := src.Holds(ctx, old)
	switch {
	case err != nil:
		return err
	case !holds:
		return j.locateInNewStream(ctx, t, src, to)
	case old.Pattern != t.Subject:
		return j.locateAfterEdit(ctx, t, src)
	}
	return nil
}

// locateAfterEdit positions a trigger whose new subject is in the same stream as its old one. The
// past of the new subject is not wanted, unless it takes over the old one's backlog.
func (j *job) locateAfterEdit(ctx context.Context, t *kv.Trigger, src source.Source) (err error) {
	old := t.Position
	overlaps := naming.Overlap(old.Pattern, t.Subject)
	if overlaps {
		for _, err := range source.Unread(ctx, j.Bus, old) {
			t.Position.Pattern = t.Subject
			return err
		}
	}
	if t.SavedAt.IsZero() {
		t.Position = src.End
		return nil
	}
	t.Position, err = src.Seek(ctx, t.SavedAt)
	if overlaps && t.Position.Seq < old.Seq { // An event that both subjects match would count twice.
		t.Position.Seq, t.Position.Time = old.Seq, old.Time
	}
	return err
}

// locateInNewStream positions a trigger that is new, has moved to another stream, or whose stream
// was replaced or restored.
func (j *job) locateInNewStream(ctx context.Context, t *kv.Trigger, src source.Source, to sink) (err error) {
	old, name := t.Position, kv.TriggerName(j.id)
	if old.Stream == "" { // It is new, unless its record was lost and its consumer is still there.
		t.Position, err = source.Acknowledged(ctx, j.Bus, name, src)
		if !errors.Is(err, bus.ErrNotFound) {
			return err
		}
	}
	if err := source.Detach(ctx, j.Bus, name, old); err != nil {
		return err
	}
	since := new(old.Time.Add(time.Nanosecond))
	if old.Pattern != t.Subject {
		since, err = to.start(ctx, *t)
		if err != nil {
			return err
		}
	}
	if since == nil {
		t.Position = src.End
		return nil
	}
	t.Position, err = src.Seek(ctx, *since)
	return err
}

// switchSubject lets a mistaken edit of a trigger's subject be undone. It returns to the former
// position if this edit brings that subject back, and otherwise notes a backlog that it leaves.
func (j *job) switchSubject(ctx context.Context, t *kv.Trigger, src source.Source) (undone bool, err error) {
	old := t.Position
	if t.Former.Pattern == t.Subject && t.Former.SameStream(src.End) && time.Now().Before(t.FormerUntil) {
		t.Position, t.Former = t.Former, kv.Position{}
		return true, source.Detach(ctx, j.Bus, kv.TriggerName(j.id), old)
	}
	if !naming.Overlap(old.Pattern, t.Subject) && hasBacklog(ctx, j.Bus, old) {
		t.Former, t.FormerUntil = old, time.Now().Add(keepRemoved)
		j.log.Warn("the trigger's subject was changed with events waiting; to keep them, change it back within 5 minutes", "was", old.Pattern)
	}
	return false, nil
}

// hasBacklog is false for a stream that cannot be read, as it may be gone.
func hasBacklog(ctx context.Context, b *bus.Bus, at kv.Position) bool {
	for _, err := range source.Unread(ctx, b, at) {
		return err == nil
	}
	return false
}
