package kv

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// Head says where a session stands. It stays small however long the session grows.
type Head struct {
	// Run and PromptSeq are the last prompt that the session took.
	Run       string `json:"run"`
	PromptSeq uint64 `json:"prompt_seq"`
	// Active says that the session has not yet passed that prompt.
	Active bool `json:"active"`
	Tip

	revision uint64
}

// Tip is a point in a session: a turn, and so all those before it.
type Tip struct {
	// Last is the turn's id, or "" before the first.
	Last string `json:"last"`
	// Turns counts them.
	Turns int `json:"turns"`
}

// Exists reports whether the head was ever stored.
func (h Head) Exists() bool { return h.revision > 0 }

func sessionKey(ref events.Ref, part string) key {
	ref.Run = "" // What a session keeps outlasts the run that wrote it.
	return key{bucket: sessions, name: bus.Escape(ref.Agent) + "." + bus.Escape(ref.Session) + "." + part, owner: ref}
}

// Head returns the head of ref's session. A new session has an empty one.
func (s *Store) Head(ctx context.Context, ref events.Ref) (Head, error) {
	head, revision, err := load[Head](ctx, s, sessionKey(ref, "head"))
	head.revision = revision
	if errors.Is(err, bus.ErrUnreadable) {
		var last Turn
		last, err = s.turnBefore(ctx, ref, "")
		head.Tip = last.Tip()
	}
	if errors.Is(err, bus.ErrNotFound) {
		err = nil
	}
	return head, err
}

// SaveHead stores a changed head, or returns [bus.ErrConflict] if another change
// came since it was read. It first adds any turns, and moves the head to the last.
func (s *Store) SaveHead(ctx context.Context, ref events.Ref, head *Head, turns ...Turn) error {
	var before []*nats.Msg
	for _, turn := range turns {
		msg, err := encode(ctx, s, turnKey(ref, turn.ID), turn)
		if err != nil {
			return fmt.Errorf("save a turn: %w", err)
		}
		before, head.Tip = append(before, msg), turn.Tip()
	}
	revision, err := swap(ctx, s, sessionKey(ref, "head"), head, head.revision, before...)
	if err != nil {
		return fmt.Errorf("save the session: %w", err)
	}
	head.revision = revision
	return nil
}

// Session is a session's head, and when it last changed.
type Session struct {
	events.Ref
	Head    Head
	Updated time.Time
}

// Sessions yields the sessions of an agent, or of all, the last to change first.
func (s *Store) Sessions(ctx context.Context, agent string) iter.Seq2[Session, error] {
	return func(yield func(Session, error) bool) {
		for msg, err := range s.bus.WalkBack(ctx, sessions.stream(), sessions.subject(bus.Token(agent)+".*.head")) {
			found := Session{Updated: msg.Time}
			if err == nil {
				names := strings.Split(strings.TrimPrefix(msg.Subject, sessions.subject("")), ".")
				found.Agent, found.Session = bus.Unescape(names[0]), bus.Unescape(names[1])
				found.Head, err = decode[Head](ctx, s, msg)
			}
			if !errors.Is(err, bus.ErrNotFound) && (!yield(found, err) || err != nil) {
				return
			}
		}
	}
}

// EraseSession removes a head of ref's session, and all that the bucket took for the session before it.
func (s *Store) EraseSession(ctx context.Context, ref events.Ref, head Head) error {
	s.Forget()
	return s.bus.PurgeBefore(ctx, sessions.stream(), sessions.subject(sessionKey(ref, ">").name), head.revision+1)
}

func orderKey(ref events.Ref) key { return sessionKey(ref, "order."+bus.Escape(ref.Run)) }

// SaveOrder stores how a fork or a retry is to start. It is kept here, and not in
// its prompt, so that the right to publish prompts is no right to forge one.
func (s *Store) SaveOrder(ctx context.Context, ref events.Ref, order events.RunStarted) error {
	return put(ctx, s, orderKey(ref), order)
}

// Order returns what [Store.SaveOrder] stored for a run, or [bus.ErrNotFound].
func (s *Store) Order(ctx context.Context, ref events.Ref) (events.RunStarted, error) {
	order, _, err := load[events.RunStarted](ctx, s, orderKey(ref))
	return order, err
}

// RemoveOrder removes the order of a run that has started.
func (s *Store) RemoveOrder(ctx context.Context, ref events.Ref) error {
	return s.bus.Purge(ctx, sessions.stream(), sessions.subject(orderKey(ref).name))
}
