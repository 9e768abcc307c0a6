package triggers

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills/internal/trigger"
	"github.com/keel-agents/keel/skills/triggers/internal/source"
)

// A watch is the wait of an approval's void_on. It differs from that of wait_for_event in failing
// closed: it ends with a doubt if its filter fails, or if its events cannot be read.

// captureGrace is how long after a watch begins its subject may still lack a stream. The process
// with the triggers role may be about to load the same config.
const captureGrace = 10 * time.Second

// addWatch is [AddWait] for a watch. It is stored only once, so that its time says since when runners have had it.
func addWatch(ctx context.Context, b *bus.Bus, w kv.Wait) (match kv.Match, found bool, err error) {
	store := kv.New(b)
	stored, err := store.HasWait(ctx, w.Run, w.CallID)
	if err == nil && !stored {
		err = store.SaveWait(ctx, w)
	}
	if err != nil {
		return kv.Match{}, false, err
	}
	match, found, err = CheckWatch(ctx, b, w)
	if found && err == nil {
		err = store.RemoveWaits(ctx, w.Run, w.CallID)
	}
	return match, found, err
}

// CheckWatch looks for a stored event that matches a watch and that no [Runner] has delivered. It
// needs no runner. If it finds none, each matching event so far has been put to [Options.Deliver].
func CheckWatch(ctx context.Context, b *bus.Bus, w kv.Wait) (match kv.Match, found bool, err error) {
	filter, err := trigger.CompileVoidOn(voidOnOf(w))
	if err != nil {
		return doubt("its void_on is not valid", err), true, nil
	}
	store := kv.New(b)
	// A correction's watches are never stored, and start with the call's first.
	saved, err := store.WaitSaved(ctx, w.Run, kv.WatchID(w.Void.CallID, 0))
	switch {
	case err == nil:
		w = startingBy(w, saved)
	case !errors.Is(err, bus.ErrNotFound):
		return kv.Match{}, false, err
	}
	src, err := source.Find(ctx, b, w.Subject)
	_, refused := errors.AsType[source.UnreadableError](err)
	switch missing := errors.Is(err, bus.ErrNotFound); {
	case refused:
		return doubt("the stream that holds "+w.Subject+" cannot be read", err), true, nil
	case missing && time.Since(w.Since) < captureGrace:
		return kv.Match{}, false, fmt.Errorf("no stream holds %s yet", w.Subject)
	case missing:
		return doubt("no stream holds "+w.Subject, fmt.Errorf("no stream holds %s; create one, or run a process with the triggers role", w.Subject)), true, nil
	case err != nil:
		return kv.Match{}, false, err
	case src.End.Created.After(w.Since.Add(captureGrace)):
		return doubt("the stream that holds "+w.Subject+" was replaced", fmt.Errorf("the stream %s is newer than the request", src.End.Stream)), true, nil
	}
	spans, err := undelivered(ctx, store, w, src)
	if err != nil {
		return kv.Match{}, false, err
	}
	return firstMatch(ctx, src, spans, w, filter)
}

// startingBy returns a watch that starts no later than it was stored. Its own start is by a worker's clock,
// and the events' times by the server's, so a worker that is ahead would miss the first of them.
func startingBy(w kv.Wait, stored time.Time) kv.Wait {
	if stored.Before(w.Since) {
		w.Since = stored
	}
	return w
}

// span is the events from one time to another, or to the stream's end if until is zero.
type span struct{ since, until time.Time }

// clockSkew is how far the clocks of two streams' leaders may differ.
const clockSkew = 10 * time.Second

// undelivered returns the events that no runner is known to have tested against a watch: those from before
// it was stored, and those that its runner is behind by. So an approval that waited a week is quick to check.
func undelivered(ctx context.Context, store *kv.Store, w kv.Wait, src source.Source) ([]span, error) {
	saved, err := store.WaitSaved(ctx, w.Run, w.CallID)
	var reader kv.Trigger
	if err == nil {
		reader, err = store.Trigger(ctx, waitOnType+":"+w.Subject)
	}
	if err != nil && !errors.Is(err, bus.ErrNotFound) {
		return nil, err
	}
	known := saved.Add(clockSkew)
	if at := reader.Position; at.SameStream(src.End) && at.Time.After(known) {
		return []span{{w.Since, known}, {since: at.Time}}, nil
	}
	return []span{{since: w.Since}}, nil
}

// firstMatch returns the first event in some spans that matches a watch.
func firstMatch(ctx context.Context, src source.Source, spans []span, w kv.Wait, filter *expr.Expr) (match kv.Match, found bool, err error) {
	// A read ends where the stream did when it began, and more may come during a long one.
	for _, s := range append(spans, span{since: src.End.Time}) {
		_, err := src.First(ctx, s.since, func(msg bus.Msg) bool {
			if !s.until.IsZero() && msg.Time.After(s.until) {
				return true
			}
			if m, matches := matchWatch(w, filter, readEvent(src.End.Stream, msg)); matches {
				match, found = m, true
			}
			return found
		})
		if found {
			return match, true, nil
		}
		if err != nil && !errors.Is(err, bus.ErrNotFound) {
			return kv.Match{}, false, err
		}
	}
	return kv.Match{}, false, nil
}

func voidOnOf(w kv.Wait) events.VoidOn { return events.VoidOn{Event: w.Subject, Filter: w.Filter} }

func doubt(told string, cause error) kv.Match { return kv.Match{Doubt: told, Cause: cause} }

// matchWatch tests an event against a watch, whose filter may be nil.
func matchWatch(w kv.Wait, filter *expr.Expr, e *event) (match kv.Match, matches bool) {
	if e.Time.Before(w.Since) || !naming.Within(e.Subject, w.Subject) {
		return kv.Match{}, false
	}
	// The model chooses args, and must not be shown another tenant's event that way.
	if tenant := e.attribute("tenant"); tenant != "" && w.Void.Tenant != "" && tenant != w.Void.Tenant {
		return kv.Match{}, false
	}
	if filter != nil {
		holds, err := filter.Bool(e.scope.With(w.Void.Variables))
		if err != nil { // The model is not shown the event, which may be about anything.
			return doubt("the filter of void_on failed on an event of "+w.Subject, fmt.Errorf("the filter of void_on: %w", err)), true
		}
		if !holds {
			return kv.Match{}, false
		}
	}
	return kv.Match{Output: e.JSON(), Time: e.Time}, true
}

// watchIndex holds the watches within one pattern. Most filters compare an id of the event with one
// of the call, so it finds those that an event can match without testing each.
type watchIndex struct {
	groups map[events.VoidOn]*watchGroup
	byKey  map[string]*watch
}

// watchGroup is the watches that have the same void_on.
type watchGroup struct {
	filter *expr.Expr
	// ofEvent and ofCall are nil unless the filter requires them to be equal.
	ofEvent, ofCall *expr.Expr
	buckets         map[bucket]map[*watch]bool
}

// bucket is a watch's value of ofCall. The zero bucket has those with none, which any event may match.
type bucket struct {
	known bool
	value string
}

type watch struct {
	kv.Wait
	key    string
	group  *watchGroup
	bucket bucket
}

func (x *watchIndex) add(key string, w kv.Wait) {
	if x.byKey == nil {
		x.groups, x.byKey = map[events.VoidOn]*watchGroup{}, map[string]*watch{}
	}
	on := voidOnOf(w)
	group := x.groups[on]
	if group == nil {
		filter, _ := trigger.CompileVoidOn(on) // It compiled when it was added.
		group = &watchGroup{filter: filter, buckets: map[bucket]map[*watch]bool{}}
		group.ofEvent, group.ofCall = trigger.JoinVoidOn(on)
		x.groups[on] = group
	}
	added := &watch{Wait: w, key: key, group: group}
	if group.ofCall != nil {
		value, err := group.ofCall.Key(expr.Vars(w.Void.Variables))
		added.bucket = bucket{known: err == nil, value: value}
	}
	if group.buckets[added.bucket] == nil {
		group.buckets[added.bucket] = map[*watch]bool{}
	}
	group.buckets[added.bucket][added], x.byKey[key] = true, added
}

// remove does nothing for a key that the index lacks. A group stays, since a config has few.
func (x *watchIndex) remove(key string) {
	w := x.byKey[key]
	if w == nil {
		return
	}
	delete(x.byKey, key)
	delete(w.group.buckets[w.bucket], w)
	if len(w.group.buckets[w.bucket]) == 0 {
		delete(w.group.buckets, w.bucket)
	}
}

// candidates yields the watches that an event may match. They may be removed meanwhile.
func (x *watchIndex) candidates(e *event) iter.Seq[*watch] {
	return func(yield func(*watch) bool) {
		for on, group := range x.groups {
			if !naming.Within(e.Subject, on.Event) {
				continue
			}
			for _, watches := range group.bucketsFor(e) {
				for w := range watches {
					if !yield(w) {
						return
					}
				}
			}
		}
	}
}

// bucketsFor returns all of the group's buckets if the event has no value to look up.
func (g *watchGroup) bucketsFor(e *event) map[bucket]map[*watch]bool {
	if g.ofEvent == nil {
		return g.buckets
	}
	value, err := g.ofEvent.Key(e.scope)
	if err != nil {
		return g.buckets
	}
	own := bucket{known: true, value: value}
	return map[bucket]map[*watch]bool{{}: g.buckets[bucket{}], own: g.buckets[own]}
}

// withdraw delivers an event to the watches that it matches, and counts them. failed is a filter's error, if any had one.
func (ws *waiters) withdraw(ctx context.Context, e *event, p *kv.Progress) (failed, err error) {
	for w := range ws.watches.candidates(e) {
		match, matches := matchWatch(w.Wait, w.group.filter, e)
		if !matches {
			continue
		}
		if match.Cause != nil {
			failed = fmt.Errorf("run %s: %w", w.Run, match.Cause)
		}
		if err := ws.deliver(ctx, w.Wait, match); err != nil {
			return nil, err
		}
		ws.watches.remove(w.key)
		p.Fired++
	}
	return failed, nil
}
