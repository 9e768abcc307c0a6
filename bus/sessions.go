package bus

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// Sessions holds the values of each session, whether they are in the bucket KEEL_SESSIONS or
// sealed. Package kv gives them their meaning. A subject or filter must be one of that bucket's,
// and but for [Sessions.Heads], must name one agent and session.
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

// Get returns the value at a subject, or [ErrNotFound].
func (ss *Sessions) Get(ctx context.Context, subject string) (Msg, error) {
	return ss.archive.last(ctx, valuesAt(subject))
}

// List yields the values that match a filter, in the order of their last writes.
func (ss *Sessions) List(ctx context.Context, filter string) iter.Seq2[Msg, error] {
	return iterate(func(emit func(Msg) error) error {
		var values []Msg
		seen := map[string]bool{}
		for _, from := range []iter.Seq2[Msg, error]{ss.streams.Walk(ctx, sessionStream, filter, 0), ss.archive.backward(ctx, valuesAt(filter))} {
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
	return iterate(func(emit func(Msg) error) error {
		listed := map[string]bool{}
		for head, err := range ss.streams.WalkBack(ctx, sessionStream, filter, time.Time{}) {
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
	return ss.archive.erase(ctx, sessionOfRun(ref), before)
}
