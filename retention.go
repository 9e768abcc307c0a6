package keel

import (
	"context"
	"errors"
	"slices"
	"sync"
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
// its turns, unless its only prompt gave it no name. A run stays while an endpoint under
// notify may still be sent one of its events, which is for three days at most. Any number of processes may
// prune at once, and one that is cut short leaves the rest to the next.
func (c *Client) Prune(ctx context.Context, before time.Time) (erased int, err error) {
	var batch []expired
	readUndelivered := sync.OnceValues(func() (*kv.Undelivered, error) { return c.store().Undelivered(ctx) })
	for end, err := range c.bus.Runs.EndsBefore(ctx, before) {
		if err != nil {
			return erased, err
		}
		undelivered, err := readUndelivered()
		if err != nil {
			return erased, err
		}
		if undelivered.Needs(end) {
			continue
		}
		tree, err := c.expired(ctx, end)
		if err != nil {
			return erased, err
		}
		if slices.ContainsFunc(tree, func(run expired) bool { return undelivered.Needs(run.end) }) { // A sub-agent's run may be needed.
			continue
		}
		batch = append(batch, tree...)
		if len(batch) < pruneBatch {
			continue
		}
		erased += len(batch)
		if err := c.eraseExpired(ctx, batch); err != nil {
			return erased, err
		}
		batch = nil
	}
	return erased + len(batch), c.eraseExpired(ctx, batch)
}

// expired is a run to erase, as it was when it was read. Whatever is written later stays, so a
// prompt that comes meanwhile, even with the same id, is not lost.
type expired struct {
	events.Ref
	end  bus.Record
	head kv.Head
	// withSession says that its session goes with it.
	withSession bool
	// subagent says that it is a sub-agent's, whose session has no values.
	subagent bool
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
	withSession := naming.IsUnnamed(ref.Session) && head.Turns <= 1 && (head.Run == ref.Run || !head.Exists())
	for q, err := range c.bus.Inbox.OfSession(ctx, ref, head.PromptSeq) {
		// Only its log keeps a run that was cancelled in the queue from starting.
		withSession = false
		if err != nil || q.Ref.Run == ref.Run {
			return nil, err
		}
	}
	if withSession {
		snapshots, err := c.store().Snapshots(ctx, ref)
		if err != nil {
			return nil, err
		}
		withSession = len(snapshots) == 0
	}
	tree, err := c.descendants(ctx, ref.Run)
	if err != nil {
		return nil, err
	}
	return append(tree, expired{Ref: ref, end: end, head: head, withSession: withSession, subagent: end.Event.ParentRun != ""}), nil
}

func (c *Client) descendants(ctx context.Context, run string) (all []expired, err error) {
	children, err := c.children(ctx, run)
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
		all = append(append(all, below...), expired{Ref: child, end: last, subagent: true})
	}
	return all, nil
}

// eraseExpired removes each log last, since that is how the next try finds the rest.
func (c *Client) eraseExpired(ctx context.Context, runs []expired) error {
	if len(runs) == 0 {
		return nil
	}
	if err := c.keepUsage(ctx); err != nil {
		return err
	}
	var owners []events.Ref
	var ids []string
	for _, run := range runs {
		owner := run.Ref
		if run.withSession {
			owner.Run = ""
		}
		owners, ids = append(owners, owner), append(ids, run.Run)
	}
	if err := c.store().EraseOutgoing(ctx, ids...); err != nil {
		return err
	}
	blobs, err := c.bus.Blobs.List(ctx, owners...)
	if err != nil {
		return err
	}
	if err := c.bus.Blobs.Remove(ctx, blobs); err != nil {
		return err
	}
	for _, run := range runs {
		if err := c.expire(ctx, run); err != nil {
			return err
		}
	}
	return nil
}

func (c *Client) expire(ctx context.Context, run expired) error {
	expire := c.store().RemovePassed
	if run.withSession {
		expire = c.store().ExpireSession
	}
	if err := expire(ctx, run.Ref, run.head); err != nil {
		return err
	}
	if err := c.eraseLog(ctx, run.Ref, run.end.Seq+1); err != nil {
		return err
	}
	if !run.withSession && !run.subagent {
		return nil
	}
	// Sealing a run lists it in its session, even one that has no values or was just erased. With no head, only that goes.
	return c.store().ExpireSession(ctx, run.Ref, kv.Head{})
}
