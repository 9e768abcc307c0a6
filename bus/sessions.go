package bus

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"iter"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/iterate"
	"github.com/keel-agents/keel/internal/naming"
)

// Sessions holds the values of each session, whether they are in the bucket KEEL_SESSIONS or
// sealed. Package kv gives them their meaning. A subject or filter must be one of that bucket's,
// and but for [Sessions.Heads], must name one agent and session.
//
// Up to the sequence that has been sealed, only the archive is believed. Once a key is trimmed, a
// kill of the server can bring back a value that it had before: see [Streams.PurgeKey].
type Sessions struct {
	streams *Streams
	archive *Archive
}

const sessionPrefix = "$KV.KEEL_SESSIONS." // agent, session, key

// sessionOf selects all the values of the session that a subject belongs to.
func sessionOf(subject string) selection {
	agent, rest, _ := strings.Cut(strings.TrimPrefix(subject, sessionPrefix), ".")
	session, _, _ := strings.Cut(rest, ".")
	name := agent + "." + session
	return selection{stream: sessionStream, owner: "session." + name, filter: sessionPrefix + name + ".>"}
}

func sessionOfRun(ref events.Ref) selection {
	return sessionOf(sessionPrefix + naming.Escape(ref.Agent) + "." + naming.Escape(ref.SessionKey()))
}

// valuesAt selects the values of a session that match a filter.
func valuesAt(filter string) selection {
	sel := sessionOf(filter)
	sel.filter = filter
	return sel
}

func isHead(subject string) bool { return naming.Within(subject, sessionPrefix+"*.*.head") }

// sealedUpTo returns the sequence up to which the bucket has been sealed. Ask after reading the bucket.
func (a *Archive) sealedUpTo(ctx context.Context) (uint64, error) {
	done, err := a.checkpoint(ctx)
	return done.Streams[sessionStream].UpTo, err
}

// unsealed leaves out of a read of the bucket the values that have been sealed.
func (ss *Sessions) unsealed(ctx context.Context, values iter.Seq2[Msg, error]) iter.Seq2[Msg, error] {
	return iterate.Over(func(emit func(Msg) error) error {
		sealed := sync.OnceValues(func() (uint64, error) { return ss.archive.sealedUpTo(ctx) })
		for msg, err := range values {
			if err != nil {
				return err
			}
			upTo, err := sealed()
			if err == nil && msg.Seq > upTo {
				err = emit(msg)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// Get returns the value at a subject, or [ErrNotFound].
func (ss *Sessions) Get(ctx context.Context, subject string) (Msg, error) {
	return ss.archive.last(ctx, valuesAt(subject))
}

// List yields the values that match a filter, in the order of their last writes.
func (ss *Sessions) List(ctx context.Context, filter string) iter.Seq2[Msg, error] {
	return iterate.Over(func(emit func(Msg) error) error {
		var values []Msg
		seen := map[string]bool{}
		for _, from := range []iter.Seq2[Msg, error]{ss.unsealed(ctx, ss.streams.Walk(ctx, sessionStream, filter, 0)), ss.archive.backward(ctx, valuesAt(filter))} {
			for msg, err := range from {
				if err != nil {
					return err
				}
				if !seen[msg.Subject] {
					values, seen[msg.Subject] = append(values, msg), true
				}
			}
		}
		slices.SortFunc(values, func(a, b Msg) int { return cmp.Compare(a.Seq, b.Seq) })
		for _, msg := range values {
			if err := emit(msg); err != nil {
				return err
			}
		}
		return nil
	})
}

// Heads yields the head of each session of an agent, or of all if that is "", the last to change first.
func (ss *Sessions) Heads(ctx context.Context, agent string) iter.Seq2[Msg, error] {
	filter := sessionPrefix + naming.Token(agent) + ".*.head"
	return iterate.Over(func(emit func(Msg) error) error {
		listed := map[string]bool{}
		for head, err := range ss.unsealed(ctx, ss.streams.WalkBack(ctx, sessionStream, filter, time.Time{})) {
			if err != nil {
				return err
			}
			listed[head.Subject] = true
			if err := emit(head); err != nil {
				return err
			}
		}
		for rec, err := range ss.archive.newestFirst(ctx, sessionKind) {
			if err != nil {
				return err
			}
			for _, head := range slices.Backward(rec.messages()) {
				if listed[head.Subject] || !naming.Within(head.Subject, filter) {
					continue
				}
				listed[head.Subject] = true
				if err := emit(head); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// Swap is [Streams.Swap] for a value of a session. The one that it replaces may be sealed.
func (ss *Sessions) Swap(ctx context.Context, msg *nats.Msg, after uint64, before ...*nats.Msg) (uint64, error) {
	msg.Header = nats.Header{}
	return ss.archive.writeAfter(ctx, valuesAt(msg.Subject), msg, after, func(guard uint64) (uint64, error) {
		return ss.streams.Swap(ctx, sessionStream, msg, guard, before...)
	})
}

// Erase removes the values of ref's session that were written before a sequence, or all if that is 0.
func (ss *Sessions) Erase(ctx context.Context, ref events.Ref, before uint64) error {
	sel := sessionOfRun(ref)
	var replaceable []Msg
	for _, key := range []string{"snapshot.*", "head"} {
		for msg, err := range ss.unsealed(ctx, ss.streams.Walk(ctx, sessionStream, strings.TrimSuffix(sel.filter, ">")+key, 0)) {
			if err != nil {
				return err
			}
			if (before == 0 || msg.Seq < before) && !beginsAnew(msg) {
				replaceable = append(replaceable, msg)
			}
		}
	}
	for _, msg := range replaceable {
		if isHead(msg.Subject) { // It goes last, since a second try finds the session by it.
			if err := ss.archive.erase(ctx, sel, msg.Seq); err != nil {
				return err
			}
		}
		err := ss.streams.PurgeKey(ctx, sessionStream, msg)
		if err != nil && !errors.Is(err, ErrConflict) { // After a conflict it has a later value, which stays.
			return err
		}
	}
	return ss.archive.erase(ctx, sel, before)
}

// AnnounceDelete tells each backup that is under way that a session is being deleted. Nothing stores it.
func (ss *Sessions) AnnounceDelete(ref events.Ref) error {
	body, _ := json.Marshal(ref) // Strings always encode.
	return ss.streams.nc.Publish(deletingSubject, body)
}

// WatchDeletes collects the sessions of [Sessions.AnnounceDelete] from now on. stop returns each of them once.
func (ss *Sessions) WatchDeletes(ctx context.Context) (stop func() ([]events.Ref, error), _ error) {
	sub, err := ss.streams.nc.SubscribeSync(deletingSubject)
	if err != nil {
		return nil, err
	}
	if err := ss.streams.flush(ctx); err != nil {
		return nil, errors.Join(err, sub.Unsubscribe())
	}
	return func() ([]events.Ref, error) {
		defer func() { _ = sub.Unsubscribe() }()
		if err := ss.streams.flush(ctx); err != nil {
			return nil, err
		}
		pending, _, err := sub.Pending()
		deleted := map[events.Ref]bool{}
		for range pending {
			msg, err := sub.NextMsgWithContext(ctx)
			if err != nil {
				return nil, err
			}
			var ref events.Ref
			if err := json.Unmarshal(msg.Data, &ref); err == nil && ref.Session != "" {
				deleted[ref] = true
			}
		}
		return slices.Collect(maps.Keys(deleted)), err
	}, nil
}

// PurgeKey removes a key of a bucket, and leaves no marker. It returns [ErrConflict] unless last is still its value.
//
// The server keeps a replaced value in its files with no tombstone, and relies on the newer one to
// hide it. With that purged, a kill would bring back the value before. So this makes that a delete marker.
func (s *Streams) PurgeKey(ctx context.Context, stream string, last Msg) error {
	seq := last.Seq
	for range 2 {
		marker := &nats.Msg{Subject: last.Subject, Header: nats.Header{"KV-Operation": {"DEL"}}}
		next, err := s.PublishGuarded(ctx, marker, last.Subject, seq)
		if code := errorCode(err); code == errAccountFull || code == errServerFull {
			break // Purging is the way out of a full store.
		}
		if err != nil {
			return err
		}
		seq = next
	}
	return s.Purge(ctx, stream, last.Subject, seq+1)
}
