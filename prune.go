package keel

import (
	"context"
	"errors"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
)

// pruneBatch is how many runs share one listing of the payloads.
const pruneBatch = 256

// Prune erases the runs that ended before a time, each whole and with its sub-agents'
// runs, and returns how many. It is what retention in keel.yaml does. A session keeps
// its turns, unless its only prompt gave it no name. Any number of processes may
// prune at once, and one that is cut short leaves the rest to the next.
func (c *Client) Prune(ctx context.Context, before time.Time) (erased int, err error) {
	var batch []expired
	for end, err := range c.bus.Runs.EndsBefore(ctx, before) {
		var family []expired
		if err == nil {
			family, err = c.expired(ctx, end)
		}
		if batch = append(batch, family...); err == nil && len(batch) >= pruneBatch {
			err, erased, batch = c.eraseExpired(ctx, batch), erased+len(batch), nil
		}
		if err != nil {
			return erased, err
		}
	}
	return erased + len(batch), c.eraseExpired(ctx, batch)
}

// expired is a run to erase, as it stood. Whatever is written later stays, so a
// prompt that comes meanwhile, even with the same id, is not lost.
type expired struct {
	events.Ref
	end  uint64
	head kv.Head
	// alone says that its session goes with it.
	alone bool
}

// expired returns an ended run after its descendants, or nothing if something may still need it.
func (c *Client) expired(ctx context.Context, end bus.Record) ([]expired, error) {
	ref := end.Event.Ref
	if parent := end.Event.ParentRun; parent != "" {
		if _, err := c.bus.Runs.LastEvent(ctx, parent); !errors.Is(err, bus.ErrNotFound) {
			return nil, err // It goes with its parent.
		}
	}
	head, err := c.store().Head(ctx, ref)
	if err != nil || head.Active && head.Run == ref.Run {
		return nil, err
	}
	alone := naming.IsUnnamed(ref.Session) && head.Turns <= 1 && (head.Run == ref.Run || !head.Exists())
	for q, err := range c.bus.Inbox.OfSession(ctx, ref, head.PromptSeq) {
		// Only its log keeps a run that was cancelled in the queue from starting.
		if alone = false; err != nil || q.Ref.Run == ref.Run {
			return nil, err
		}
	}
	if alone {
		snapshots, err := c.store().Snapshots(ctx, ref)
		if alone = len(snapshots) == 0; err != nil {
			return nil, err
		}
	}
	family, err := c.descendants(ctx, ref.Run)
	if err != nil {
		return nil, err
	}
	return append(family, expired{Ref: ref, end: end.Seq, head: head, alone: alone}), nil
}

func (c *Client) descendants(ctx context.Context, run string) (all []expired, err error) {
	children, err := c.bus.Runs.Children(ctx, run)
	if err != nil {
		return nil, err
	}
	for _, child := range children {
		last, err := c.bus.Runs.LastEvent(ctx, child.Run)
		if errors.Is(err, bus.ErrNotFound) || err == nil && last.Event.Type() != events.TypeRunEnded {
			continue
		}
		var below []expired
		if err == nil {
			below, err = c.descendants(ctx, child.Run)
		}
		if err != nil {
			return nil, err
		}
		all = append(append(all, below...), expired{Ref: child, end: last.Seq})
	}
	return all, nil
}

// eraseExpired removes each log last, since that is how the next try finds the rest.
func (c *Client) eraseExpired(ctx context.Context, runs []expired) error {
	if len(runs) == 0 {
		return nil
	}
	var owners []events.Ref
	for _, run := range runs {
		owner := run.Ref
		if run.alone {
			owner.Run = ""
		}
		owners = append(owners, owner)
	}
	if err := c.bus.Blobs.Erase(ctx, owners...); err != nil {
		return err
	}
	for _, run := range runs {
		if run.alone && run.head.Exists() {
			if err := c.store().EraseSessionAsOf(ctx, run.Ref, run.head); err != nil {
				return err
			}
		}
		if err := c.bus.Runs.EraseBefore(ctx, run.Run, run.end+1); err != nil {
			return err
		}
	}
	return nil
}
