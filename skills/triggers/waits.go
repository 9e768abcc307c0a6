package triggers

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills/internal/trigger"
	"github.com/keel-agents/keel/skills/triggers/internal/source"
)

// AddWait stores a wait, and then looks for a matching event that has come already, so that none
// falls between the two. If it finds one, it removes the wait and returns the match. Otherwise a
// [Runner] delivers the match later. It is safe to repeat.
func AddWait(ctx context.Context, b *bus.Bus, w kv.Wait) (match kv.Match, found bool, err error) {
	if w.Void != nil {
		return addWatch(ctx, b, w)
	}
	compiled, err := compileWait(w)
	if err != nil {
		return kv.Match{}, false, err
	}
	store := kv.New(b)
	if err := store.SaveWait(ctx, w); err != nil {
		return kv.Match{}, false, err
	}
	src, err := source.Find(ctx, b, w.Subject)
	if _, refused := errors.AsType[source.UnreadableError](err); refused || errors.Is(err, bus.ErrNotFound) {
		return kv.Match{}, false, nil // The pattern's status says why, and a stream may yet come.
	}
	if err != nil {
		return kv.Match{}, false, err
	}
	msg, err := src.First(ctx, w.Since, func(msg bus.Msg) bool {
		ends, _ := compiled.endedBy(readEvent(src.End.Stream, msg)) // The runner counts the errors.
		return ends
	})
	if errors.Is(err, bus.ErrNotFound) {
		return kv.Match{}, false, nil
	}
	if err != nil {
		return kv.Match{}, false, err
	}
	e := readEvent(src.End.Stream, msg)
	return kv.Match{Output: e.JSON(), Time: e.Time}, true, store.RemoveWaits(ctx, w.Run, w.CallID)
}

type waiter struct {
	kv.Wait
	condition *expr.Expr
	// required has an entry for each filter in Requires.
	required []*expr.Expr
}

func compileWait(w kv.Wait) (waiter, error) {
	condition, err := trigger.CompileWait(w.Subject, w.Filter)
	compiled := waiter{Wait: w, condition: condition}
	if err != nil || w.Requires == nil {
		return compiled, err
	}
	for _, entry := range w.Requires.Filters {
		filter, err := trigger.CompileWaitOn(entry)
		if err != nil {
			return compiled, err
		}
		compiled.required = append(compiled.required, filter)
	}
	return compiled, nil
}

func (w waiter) endedBy(e *event) (bool, error) {
	if e.Time.Before(w.Since) || !w.Until.IsZero() && e.Time.After(w.Until) || !naming.Within(e.Subject, w.Subject) {
		return false, nil
	}
	// These come first, so that the model's filter never reads an event that is not for its run.
	for i, filter := range w.required {
		if !naming.Within(e.Subject, w.Requires.Filters[i].Subject) {
			continue
		}
		holds, err := filter.Bool(e.scope.With(w.Requires.Variables))
		if err != nil {
			return false, fmt.Errorf("the filter of wait_on: %w", err)
		}
		if !holds {
			return false, nil
		}
	}
	return e.passes(w.condition)
}

// waiters is the sink that ends the waits within one wait_on pattern. A wait that
// is stored too late for a refresh finds the events of that batch in [AddWait].
type waiters struct {
	job      *job
	pattern  string
	byKey    map[string]waiter
	watches  watchIndex
	revision uint64
}

func (ws *waiters) start(ctx context.Context, _ kv.Trigger) (since *time.Time, err error) {
	err = ws.refresh(ctx)
	for _, w := range ws.byKey {
		if since == nil || w.Since.Before(*since) {
			since = &w.Since
		}
	}
	for _, w := range ws.watches.byKey {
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
		ws.watches.remove(change.Key)
		switch {
		case change.Removed, !naming.Within(change.Value.Subject, ws.pattern):
		case change.Value.Void != nil:
			ws.watches.add(change.Key, startingBy(change.Value, change.Time))
		default:
			if w, err := compileWait(change.Value); err == nil { // It compiled when it was added.
				ws.byKey[change.Key] = w
			}
		}
		ws.revision = change.Revision
	}
	return nil
}

func (ws *waiters) take(ctx context.Context, e *event, p *kv.Progress) (time.Duration, error) {
	fired := p.Fired
	unreadable, err := ws.withdraw(ctx, e, p)
	if err != nil {
		return 0, err
	}
	for key, w := range ws.byKey {
		ends, err := w.endedBy(e)
		if err != nil {
			unreadable = fmt.Errorf("run %s: %w", w.Run, err)
		}
		if !ends {
			continue
		}
		if err := ws.deliver(ctx, w.Wait, kv.Match{Output: e.JSON(), Time: e.Time}); err != nil {
			return 0, err
		}
		delete(ws.byKey, key)
		p.Fired++
	}
	if unreadable != nil {
		countError(p, e.id(), unreadable)
	} else if p.Fired == fired {
		p.Filtered++
	}
	return 0, nil
}

// deliver ends a wait, and then removes it.
func (ws *waiters) deliver(ctx context.Context, w kv.Wait, match kv.Match) error {
	if err := ws.job.Deliver(ctx, w, match); err != nil {
		return fmt.Errorf("wake run %s: %w", w.Run, err)
	}
	return ws.job.store.RemoveWaits(ctx, w.Run, w.CallID)
}
