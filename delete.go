package keel

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/bus"
	"github.com/keel-agents/keel/internal/text"
)

// stopPatience is how long a session's runs and tasks have to end before it is erased from under them.
const stopPatience = 15 * time.Second

// DeleteSession cancels a session's runs and ends its background tasks. Then it
// erases its prompts, runs, sub-agents' runs, chunks, timers, turns, snapshots and
// payloads. If it is cut short, call it again. It leaves the workspace, and forks.
func (c *Client) DeleteSession(ctx context.Context, agent, name string) error {
	ref, err := sessionRef(agent, name)
	if err != nil {
		return err
	}
	head, err := c.store().Head(ctx, ref)
	if err != nil {
		return err
	}
	var unended []string
	exists := head.Exists()
	for run, err := range c.Runs(ctx, Filter{Agent: ref.Agent, Session: name}) {
		if err != nil {
			return err
		}
		if exists = true; run.Ended.IsZero() {
			unended = append(unended, run.ID)
		}
	}
	if !exists {
		return fmt.Errorf("%w: the agent %s has none named %q", ErrUnknownSession, ref.Agent, text.Line(name, 80))
	}
	c.stopRuns(ctx, ref, unended)
	return c.erase(ctx, ref)
}

// stopRuns cancels runs, the newest first so that none starts as another ends, and
// waits for the session to settle. With no runtime there is nothing to stop.
func (c *Client) stopRuns(ctx context.Context, ref events.Ref, runs []string) {
	ctx, cancel := context.WithTimeout(ctx, stopPatience)
	defer cancel()
	for _, run := range runs {
		err := c.bus.Control(ctx, bus.Control{Agent: ref.Agent, Run: run, Verb: bus.Cancel, By: "keel", Reason: "its session is being deleted"})
		if errors.Is(err, ErrNoRuntime) {
			return
		}
	}
	running := func(run string) bool { return !c.hasEnded(ctx, run) }
	for slices.ContainsFunc(runs, running) && bus.Pause(ctx, 10*time.Millisecond) == nil {
	}
	_, _, _ = c.head(ctx, ref.Agent, ref.Session) // It waits for the last turn to be written.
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

// erase removes a sub-agent's run before its parent's, and the head last, since those are how a second try finds the rest.
func (c *Client) erase(ctx context.Context, ref events.Ref) error {
	ref.Run = ""
	if err := errors.Join(c.stopTasks(ctx, ref), c.bus.EraseSession(ctx, ref)); err != nil {
		return err
	}
	var runs []string
	for start, err := range c.bus.Starts(ctx, ref.Agent, ref.Session) {
		if err != nil {
			return err
		}
		runs = append(runs, start.Event.Run)
	}
	for _, run := range runs {
		children, err := c.bus.Children(ctx, run)
		for _, child := range children {
			err = errors.Join(err, c.erase(ctx, child))
		}
		if err := errors.Join(err, c.store().RemoveWaits(ctx, run), c.bus.EraseLog(ctx, run)); err != nil {
			return err
		}
	}
	if err := c.bus.EraseBlobs(ctx, ref); err != nil {
		return err
	}
	return c.store().EraseSession(ctx, ref)
}
