package keel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

const (
	// stopTimeout is how long a session's runs and tasks have to end before it is erased from under them.
	stopTimeout = 15 * time.Second
	// deleteRounds is how often a delete begins again for prompts that came meanwhile.
	deleteRounds = 25
	// reopenTime is how long an embedded server takes to notice that a write found the disk full, and to reopen its store.
	reopenTime = 2 * time.Second
)

// DeleteSession cancels a session's runs and ends its background tasks. Then it
// erases its prompts, runs, sub-agents' runs, chunks, timers, turns, snapshots and
// payloads. It leaves the workspace, and forks. After an error of the server it tries once more,
// 2 seconds later. If it is still cut short, call it again.
//
// A prompt that comes meanwhile either ends before it is erased, or begins the session anew.
// With no runtime up, nothing can end a run, so the session is erased as it is found.
//
// It returns [ErrUnknownSession], or [ErrBusy] if prompts keep coming or the session is that of
// a sub-agent whose parent has not ended.
func (c *Client) DeleteSession(ctx context.Context, agent, name string) error {
	ref, err := c.sessionRef(agent, name)
	if err != nil {
		return err
	}
	err = c.deleteSession(ctx, ref)
	if _, refused := errors.AsType[*jetstream.APIError](err); !refused && !bus.Unavailable(err) {
		return err
	}
	// A delete is the way out of a full disk, so it must outlast the reopening of the store.
	if ended := bus.Pause(ctx, reopenTime); ended != nil {
		return err
	}
	if err := c.deleteSession(ctx, ref); !errors.Is(err, ErrUnknownSession) { // The first try may have lost only its last answer.
		return err
	}
	return nil
}

func (c *Client) deleteSession(ctx context.Context, ref events.Ref) error {
	stopped := map[work]bool{}
	for round := range deleteRounds {
		found, err := c.contentsOf(ctx, ref)
		if err == nil {
			err = c.refuseIfAwaited(ctx, found.parent)
		}
		switch empty := !found.head.Exists() && len(found.runs) == 0; {
		case err != nil, empty && round > 0: // Another call has erased it.
			return err
		case empty:
			return unknownSession(ref)
		}
		fresh := slices.DeleteFunc(slices.Clone(found.open), func(w work) bool { return stopped[w] })
		for _, w := range fresh {
			stopped[w] = true
		}
		if len(fresh) > 0 {
			runtimeIsUp := c.stop(ctx, ref, fresh)
			if runtimeIsUp {
				continue // What they did as they ended must be erased too.
			}
		}
		err = c.eraseAnnounced(ctx, ref, found)
		if !errors.Is(err, bus.ErrConflict) {
			return err
		}
	}
	return fmt.Errorf("%w: prompts keep coming; stop what sends them, and delete it again", ErrBusy)
}

// work is a prompt in the inbox, passed or not, or without one, a run that its session has not passed.
type work struct {
	run    string
	prompt uint64
}

// contents is what a session was found to hold. Only that is erased, so nothing that came later is.
type contents struct {
	head kv.Head
	runs []string
	// open ends with the prompts, oldest first.
	open []work
	// parent is set in a sub-agent's session.
	parent string
}

// contentsOf reads the head first, so that saving it fails if the session has moved on since.
func (c *Client) contentsOf(ctx context.Context, ref events.Ref) (found contents, err error) {
	found.head, err = c.store().Head(ctx, ref)
	if err != nil {
		return found, err
	}
	if found.head.Active {
		found.open = append(found.open, work{run: found.head.Run})
	}
	for start, err := range c.bus.Runs.Starts(ctx, ref.Agent, ref.SessionKey(), time.Time{}) {
		if err != nil {
			return found, err
		}
		run := start.Event.Run
		found.runs = append(found.runs, run)
		found.parent = cmp.Or(found.parent, start.Event.ParentRun)
		if !c.hasEnded(ctx, run) {
			found.open = append(found.open, work{run: run})
		}
	}
	if err := c.addHalfErased(ctx, ref, &found); err != nil {
		return found, err
	}
	// The whole inbox, since a prompt may not be on its session's subject yet.
	for q, err := range c.bus.Inbox.List(ctx, ref.Agent, 0) {
		if err != nil {
			return found, err
		}
		if q.Ref.SessionKey() == ref.SessionKey() {
			found.runs, found.open = append(found.runs, q.Ref.Run), append(found.open, work{run: q.Ref.Run, prompt: q.Seq})
		}
	}
	return found, nil
}

// addHalfErased adds the runs whose start went with a delete that was cut short. A sealed run may be in several records.
func (c *Client) addHalfErased(ctx context.Context, ref events.Ref, found *contents) error {
	seen := map[string]bool{}
	for _, run := range found.runs {
		seen[run] = true
	}
	for run, err := range c.bus.Runs.SealedIn(ctx, ref) {
		if err != nil {
			return err
		}
		if seen[run] {
			continue
		}
		seen[run] = true
		remains, err := c.bus.Runs.HasRemains(ctx, run)
		if err != nil {
			return err
		}
		if remains {
			found.runs = append(found.runs, run)
		}
	}
	return nil
}

// refuseIfAwaited keeps a sub-agent's run for its parent, which would wait for it for ever.
func (c *Client) refuseIfAwaited(ctx context.Context, parent string) error {
	if parent == "" {
		return nil
	}
	last, err := c.bus.Runs.LastEvent(ctx, parent)
	switch {
	case errors.Is(err, bus.ErrNotFound):
		return nil
	case err == nil && last.Event.Type() != events.TypeRunEnded:
		return fmt.Errorf("%w: it is a sub-agent's, whose parent %s has not ended; cancel that run, or delete its session", ErrBusy, parent)
	default:
		return err
	}
}

// stop cancels runs, the newest first so that none starts as another ends. It waits until
// their session has passed them, and so answered their asks. It returns false if there is no runtime.
func (c *Client) stop(ctx context.Context, session events.Ref, open []work) bool {
	for _, w := range slices.Backward(open) {
		err := c.bus.Runs.Control(ctx, bus.Control{Agent: session.Agent, Run: w.run, Verb: bus.Cancel, By: "keel", Reason: "its session is being deleted"})
		if errors.Is(err, ErrNoRuntime) {
			return false
		}
		if errors.Is(err, context.DeadlineExceeded) {
			break // The runtime is frozen.
		}
	}
	for _, w := range open {
		// Each has its own timeout, since a long backlog takes a while to pass.
		deadline := time.Now().Add(stopTimeout)
		for c.isOpen(ctx, session, w) {
			if time.Now().After(deadline) {
				return true
			}
			if err := bus.Pause(ctx, 10*time.Millisecond); err != nil {
				return true
			}
		}
	}
	return true
}

// isOpen reports whether a session has yet to pass some work. After an error, it may have.
func (c *Client) isOpen(ctx context.Context, session events.Ref, w work) bool {
	head, err := c.store().Head(ctx, session)
	if err != nil || head.Active && head.Run == w.run {
		return true
	}
	if w.prompt > 0 {
		q, err := c.bus.Inbox.At(ctx, w.prompt)
		if err != nil {
			return !errors.Is(err, bus.ErrNotFound)
		}
		passed, err := c.store().HasPassed(ctx, head, q)
		return err != nil || !passed
	}
	last, err := c.bus.Runs.LastEvent(ctx, w.run)
	return !errors.Is(err, bus.ErrNotFound) && (err != nil || last.Event.Type() != events.TypeRunEnded)
}

func (c *Client) stopTasks(ctx context.Context, ref events.Ref) error {
	tasks, err := c.bus.Tasks.List(ctx, ref)
	if errors.Is(err, ErrNoStreams) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, stopTimeout)
	defer cancel()
	// An owner answers until it has stored its task's end, which must come before the erasing.
	for len(tasks) > 0 && ctx.Err() == nil {
		var running []bus.Task
		for _, t := range tasks {
			if t.End != "" {
				continue
			}
			if err := c.bus.Tasks.Ask(ctx, ref, t.ID, bus.TaskStop); err == nil {
				running = append(running, t)
			}
		}
		tasks = running
		_ = bus.Pause(ctx, 10*time.Millisecond)
	}
	return err
}

// eraseAnnounced tells backups both before and after, since one may begin or end in between.
func (c *Client) eraseAnnounced(ctx context.Context, ref events.Ref, found contents) error {
	if err := c.bus.Sessions.AnnounceDelete(ref); err != nil {
		return err
	}
	if err := c.erase(ctx, ref, found); err != nil {
		return err
	}
	return c.bus.Sessions.AnnounceDelete(ref)
}

// erase empties the session's head, and then removes only what came before that: a
// later run names none of it. It returns [bus.ErrConflict] if the session has moved on.
//
// A sub-agent's run goes before its parent's, and the head last, since those are how a second try finds the rest.
func (c *Client) erase(ctx context.Context, ref events.Ref, found contents) error {
	ref.Run = ""
	for _, w := range found.open {
		if w.prompt > 0 {
			if err := c.bus.Inbox.Remove(ctx, w.prompt); err != nil {
				return err
			}
		}
	}
	if err := errors.Join(c.stopTasks(ctx, ref), c.bus.Tasks.Erase(ctx, ref)); err != nil {
		return err
	}
	head := found.head
	blobs, err := c.bus.Blobs.List(ctx, ref)
	if err != nil {
		return err
	}
	if err := c.bus.Inbox.RemoveLongRun(ctx, head.Run, head.LongRun); err != nil {
		return err
	}
	head.Active, head.LongRun, head.Tip = false, 0, kv.Tip{}
	if err := c.store().SaveHead(ctx, ref, &head); err != nil {
		return err
	}

	for _, run := range found.runs {
		if err := c.eraseRun(ctx, events.Ref{Agent: ref.Agent, Session: ref.Session, Run: run, Owner: ref.Owner}); err != nil {
			return err
		}
	}
	if err := c.bus.Blobs.Remove(ctx, blobs); err != nil {
		return err
	}
	return c.store().EraseSession(ctx, ref, head)
}

func (c *Client) eraseRun(ctx context.Context, ref events.Ref) error {
	children, err := c.children(ctx, ref.Run)
	if err != nil {
		return err
	}
	for _, child := range children {
		found, err := c.contentsOf(ctx, child)
		if err == nil {
			err = c.erase(ctx, child, found)
		}
		if err != nil {
			return err
		}
	}
	if err := errors.Join(c.store().RemoveWaits(ctx, ref.Run, ""), c.store().EraseOutgoing(ctx, ref.Run), c.bus.Queues.EraseTickets(ctx, ref)); err != nil {
		return err
	}
	if err := c.keepUsage(ctx); err != nil {
		return err
	}
	return c.eraseLog(ctx, ref, 0)
}

// eraseLog removes a run's events before a sequence, or all of them for 0, with its scores and what backtests
// keep of it. Those go first, since only the log leads a second try to them, and again last, in case any came meanwhile.
func (c *Client) eraseLog(ctx context.Context, ref events.Ref, before uint64) error {
	eraseAttached := func() error {
		return errors.Join(c.store().EraseScores(ctx, ref.Run), c.store().EraseBacktestsOf(ctx, ref))
	}
	if err := eraseAttached(); err != nil {
		return err
	}
	if err := c.bus.Runs.Erase(ctx, ref.Run, before); err != nil {
		return err
	}
	return eraseAttached()
}

// children returns the sub-agents' runs that a run has called for.
func (c *Client) children(ctx context.Context, run string) ([]events.Ref, error) {
	var children []events.Ref
	for rec, err := range c.bus.Runs.Log(ctx, run, bus.Record{}) {
		if err != nil {
			return nil, err
		}
		if call, _ := rec.Event.Data.(events.ToolCall); call.ChildRun != "" {
			children = append(children, events.ChildOf(rec.Event.Ref, call))
		}
	}
	return children, nil
}
