package keel

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/bus"
	"github.com/keel-agents/keel/internal/kv"
	"github.com/keel-agents/keel/internal/text"
)

// stopPatience is how long a session's runs and tasks have to end before it is erased from under them.
const stopPatience = 15 * time.Second

// DeleteSession cancels a session's runs and ends its background tasks. Then it
// erases its prompts, runs, sub-agents' runs, chunks, timers, turns, snapshots and
// payloads. If it is cut short, call it again. It leaves the workspace, and forks.
// A prompt that comes meanwhile is either erased too, or begins the session anew.
func (c *Client) DeleteSession(ctx context.Context, agent, name string) error {
	ref, err := sessionRef(agent, name)
	if err != nil {
		return err
	}
	unended, err := c.unended(ctx, ref)
	for giveUp := time.Now().Add(stopPatience); err == nil; {
		attended := c.stopRuns(ctx, ref, unended)
		if err := c.erase(ctx, ref, !attended || time.Now().After(giveUp)); !errors.Is(err, bus.ErrConflict) {
			return err
		}
		if unended, err = c.unended(ctx, ref); errors.Is(err, ErrUnknownSession) {
			return nil // Another call has erased it.
		}
	}
	return err
}

// unended returns the runs that a session has not passed, the newest first, or why it cannot be deleted.
func (c *Client) unended(ctx context.Context, ref events.Ref) (runs []string, err error) {
	head, err := c.store().Head(ctx, ref)
	if err != nil {
		return nil, err
	}
	exists := head.Exists()
	for run, err := range c.Runs(ctx, Filter{Agent: ref.Agent, Session: ref.Session}) {
		if err == nil {
			err = c.refuseIfAwaited(ctx, run)
		}
		if err != nil {
			return nil, err
		}
		if exists = true; run.Ended.IsZero() {
			runs = append(runs, run.ID)
		}
	}
	if !exists {
		return nil, fmt.Errorf("%w: the agent %s has none named %q", ErrUnknownSession, ref.Agent, text.Line(ref.Session, 80))
	}
	if head.Active && !slices.Contains(runs, head.Run) {
		runs = append(runs, head.Run)
	}
	return runs, nil
}

// refuseIfAwaited keeps a sub-agent's run for its parent, which would wait for it for ever.
func (c *Client) refuseIfAwaited(ctx context.Context, run Run) error {
	if run.ParentRun == "" {
		return nil
	}
	last, err := c.bus.LastEvent(ctx, run.ParentRun)
	switch {
	case errors.Is(err, bus.ErrNotFound):
		return nil
	case err == nil && last.Event.Type() != events.TypeRunEnded:
		return fmt.Errorf("%w: it is a sub-agent's, whose parent %s has not ended; cancel that run, or delete its session", ErrBusy, run.ParentRun)
	default:
		return err
	}
}

// stopRuns cancels runs, the newest first so that none starts as another ends, and
// waits for the session to settle. It returns false if there is no runtime, and so nothing to stop.
func (c *Client) stopRuns(ctx context.Context, ref events.Ref, runs []string) bool {
	ctx, cancel := context.WithTimeout(ctx, stopPatience)
	defer cancel()
	for _, run := range runs {
		err := c.bus.Control(ctx, bus.Control{Agent: ref.Agent, Run: run, Verb: bus.Cancel, By: "keel", Reason: "its session is being deleted"})
		if errors.Is(err, ErrNoRuntime) {
			return false
		}
	}
	running := func(run string) bool {
		last, err := c.bus.LastEvent(ctx, run)
		return err == nil && last.Event.Type() != events.TypeRunEnded
	}
	for ctx.Err() == nil && slices.ContainsFunc(runs, running) {
		_ = bus.Pause(ctx, 10*time.Millisecond)
	}
	_, _, _ = c.head(ctx, ref.Agent, ref.Session) // It waits for the last turn to be written.
	return true
}

func (c *Client) stopTasks(ctx context.Context, ref events.Ref) error {
	tasks, err := c.bus.Tasks(ctx, ref)
	if errors.Is(err, ErrNoStreams) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, stopPatience)
	defer cancel()
	// An owner answers until it has stored its task's end, which must come before the erasing.
	for len(tasks) > 0 && ctx.Err() == nil {
		tasks = slices.DeleteFunc(tasks, func(t bus.Task) bool { return t.End != "" || c.bus.AskTask(ctx, ref, t.ID, bus.TaskStop) != nil })
		_ = bus.Pause(ctx, 10*time.Millisecond)
	}
	return err
}

// erase empties the session's head, and then removes only what came before that: a
// later run names none of it. It returns [bus.ErrConflict] if a run has begun, or,
// unless forced, if one is under way.
//
// A sub-agent's run goes before its parent's, and the head last, since those are how a second try finds the rest.
func (c *Client) erase(ctx context.Context, ref events.Ref, force bool) error {
	ref.Run = ""
	head, err := c.store().Head(ctx, ref)
	if err == nil && head.Active && !force {
		err = bus.ErrConflict
	}
	if err == nil {
		err = errors.Join(c.stopTasks(ctx, ref), c.bus.EraseSession(ctx, ref))
	}
	if err != nil {
		return err
	}
	var runs []string
	for start, err := range c.bus.Starts(ctx, ref.Agent, ref.Session) {
		if err != nil {
			return err
		}
		runs = append(runs, start.Event.Run)
	}
	blobs, err := c.bus.BlobsOf(ctx, ref)
	if head.Active, head.Tip = false, (kv.Tip{}); err == nil {
		err = c.store().SaveHead(ctx, ref, &head)
	}
	if err != nil {
		return err
	}

	for _, run := range runs {
		children, err := c.bus.Children(ctx, run)
		for _, child := range children {
			err = errors.Join(err, c.erase(ctx, child, true))
		}
		if err := errors.Join(err, c.store().RemoveWaits(ctx, run, ""), c.bus.EraseLog(ctx, run)); err != nil {
			return err
		}
	}
	if err := c.bus.RemoveBlobs(ctx, blobs); err != nil {
		return err
	}
	return c.store().EraseSession(ctx, ref, head)
}
