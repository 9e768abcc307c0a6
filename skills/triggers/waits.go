package triggers

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
)

// Wait is a call of wait_for_event that has no result yet.
type Wait = kv.Wait

// Match is the event that ends a wait.
type Match = kv.Match

// AddWait stores a wait, and then looks for an event that has come already, so
// that none falls between. If it finds one, the wait is over. It is safe to repeat.
func AddWait(ctx context.Context, b *bus.Bus, w Wait) (match Match, found bool, err error) {
	compiled, err := compileWait(w)
	if err != nil {
		return Match{}, false, err
	}
	store := kv.New(b)
	if err := store.SaveWait(ctx, w); err != nil {
		return Match{}, false, err
	}
	source, err := b.Sources.Find(ctx, w.Subject)
	if _, refused := errors.AsType[bus.UnreadableError](err); refused || errors.Is(err, bus.ErrNotFound) {
		return Match{}, false, nil // The pattern's status says why, and a stream may yet come.
	}
	if err != nil {
		return Match{}, false, err
	}
	from, err := b.Sources.Seek(ctx, source, w.Since)
	if err != nil {
		return Match{}, false, err
	}
	for msg, err := range b.Sources.Unread(ctx, from) {
		if err != nil {
			return Match{}, false, err
		}
		e := readEvent(from.Stream, msg)
		if ends, _ := compiled.endedBy(e); ends { // The runner counts the errors.
			return Match{Output: e.JSON(), Time: e.Time}, true, store.RemoveWaits(ctx, w.Run, w.CallID)
		}
	}
	return Match{}, false, nil
}

type waiter struct {
	Wait
	condition *expr.Expr
}

func compileWait(w Wait) (waiter, error) {
	condition, err := skills.CompileWaitFilter(w.Subject, w.Filter)
	return waiter{Wait: w, condition: condition}, err
}

func (w waiter) endedBy(e *event) (bool, error) {
	if e.Time.Before(w.Since) || !w.Until.IsZero() && e.Time.After(w.Until) || !bus.Within(e.Subject, w.Subject) {
		return false, nil
	}
	return e.passes(w.condition)
}

// waiters is the sink that ends the waits within one wait_on pattern. A wait that
// is stored too late for a refresh finds the events of that batch in [AddWait].
type waiters struct {
	job      *job
	pattern  string
	byKey    map[string]waiter
	revision uint64
}

func (ws *waiters) start(ctx context.Context, _ kv.Trigger) (since *time.Time, err error) {
	err = ws.refresh(ctx)
	for _, w := range ws.byKey {
		if since == nil || w.Since.Before(*since) {
			since = &w.Since
		}
	}
	return since, err
}

func (ws *waiters) refresh(ctx context.Context) error {
	for change, err := range ws.job.store.WaitChanges(ctx, ws.revision) {
		if err != nil {
			return err
		}
		delete(ws.byKey, change.Key)
		if !change.Removed && bus.Within(change.Value.Subject, ws.pattern) {
			if w, err := compileWait(change.Value); err == nil { // It compiled when it was added.
				ws.byKey[change.Key] = w
			}
		}
		ws.revision = change.Revision
	}
	return nil
}

func (ws *waiters) take(ctx context.Context, e *event, p *kv.Progress) (time.Duration, error) {
	var unreadable error
	fired := p.Fired
	for key, w := range ws.byKey {
		ends, err := w.endedBy(e)
		if err != nil {
			unreadable = fmt.Errorf("run %s: %w", w.Run, err)
		}
		if !ends {
			continue
		}
		if err := ws.job.Deliver(ctx, w.Wait, Match{Output: e.JSON(), Time: e.Time}); err != nil {
			return 0, fmt.Errorf("wake run %s: %w", w.Run, err)
		}
		if err := ws.job.store.RemoveWaits(ctx, w.Run, w.CallID); err != nil {
			return 0, err
		}
		delete(ws.byKey, key)
		p.Fired++
	}
	if unreadable != nil {
		countError(p, e, unreadable)
	} else if p.Fired == fired {
		p.Filtered++
	}
	return 0, nil
}
