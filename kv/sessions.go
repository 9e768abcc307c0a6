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
	"github.com/keel-agents/keel/internal/naming"
)

// Head is a session's current state: the prompt that it is on, and its latest turn. It stays
// small however long the session grows. Workers claim a session by a guarded write of its head.
type Head struct {
	// Run and PromptSeq are the last prompt that the session took.
	Run       string `json:"run"`
	PromptSeq uint64 `json:"prompt_seq"`
	// Active says that the session is not yet done with that prompt.
	Active bool `json:"active"`
	// LongRun, unless it is 0, is the sequence of the [bus.LongRun] that has taken the prompt's place.
	LongRun uint64 `json:"long_run,omitempty"`
	Tip

	revision uint64
	// deleted says that the revision is that of a delete marker.
	deleted bool
}

// Tip is a point in a session: a turn, and so all those before it.
type Tip struct {
	// Last is the turn's id, or "" before the first.
	Last string `json:"last"`
	// Turns counts them.
	Turns int `json:"turns"`
}

// Exists reports whether the head is stored.
func (h Head) Exists() bool { return h.revision > 0 && !h.deleted }

func sessionKey(ref events.Ref, part string) key {
	ref.Run = "" // What a session keeps outlasts the run that wrote it.
	return key{bucket: sessions, name: naming.Escape(ref.Agent) + "." + naming.Escape(ref.SessionKey()) + "." + part, owner: ref}
}

// Head returns the head of ref's session. A new session has an empty one, and no error.
// If the head is corrupt, it returns one that points to the session's newest turn.
func (s *Store) Head(ctx context.Context, ref events.Ref) (Head, error) {
	head, revision, err := load[Head](ctx, s, sessionKey(ref, "head"))
	head.revision = revision
	if errors.Is(err, bus.ErrUnreadable) {
		var last Turn
		last, err = s.turnBefore(ctx, ref, "")
		head.Tip = last.tip()
	}
	if errors.Is(err, bus.ErrNotFound) {
		head.deleted, err = revision > 0, nil
	}
	return head, err
}

// SaveHead stores a head that was read with [Store.Head] and changed. It returns
// [bus.ErrConflict] if another write came since that read. It first stores any turns, and moves
// the head to the last of them. After a success, head can be changed and saved again.
func (s *Store) SaveHead(ctx context.Context, ref events.Ref, head *Head, turns ...Turn) error {
	var before []*nats.Msg
	for _, turn := range turns {
		msg, err := encode(ctx, s, turnKey(ref, turn.ID), turn)
		if err != nil {
			return fmt.Errorf("save a turn: %w", err)
		}
		before, head.Tip = append(before, msg), turn.tip()
	}
	revision, err := swap(ctx, s, sessionKey(ref, "head"), head, head.revision, before...)
	if err != nil {
		return fmt.Errorf("save the session: %w", err)
	}
	head.revision, head.deleted = revision, false
	return nil
}

// CreateSession stores turns as the history of a session that has none, and otherwise returns
// [bus.ErrConflict]. The session gets all the turns or none, since its head is written last.
func (s *Store) CreateSession(ctx context.Context, ref events.Ref, turns []Turn) error {
	head, err := s.CurrentHead(ctx, ref)
	if err != nil {
		return err
	}
	if head.Active || head.Last != "" {
		return bus.ErrConflict
	}
	for _, turn := range turns {
		turn.Displaces = "" // The other branches stay in the session that it came from.
		if err := s.SaveTurn(ctx, ref, turn); err != nil {
			return err
		}
		head.Tip = turn.tip()
	}
	return s.SaveHead(ctx, ref, &head)
}

// Session is a session's head, and when it last changed.
type Session struct {
	events.Ref
	Head    Head
	Updated time.Time
}

// Sessions yields the sessions of an agent, or of all if that is "", the last to change first.
func (s *Store) Sessions(ctx context.Context, agent string) iter.Seq2[Session, error] {
	return func(yield func(Session, error) bool) {
		for msg, err := range s.bus.Sessions.Heads(ctx, agent) {
			found := Session{Updated: msg.Time}
			if err == nil {
				names := strings.Split(strings.TrimPrefix(msg.Subject, sessions.subject("")), ".")
				found.Ref = bus.RefOfTokens(names[0], names[1], "")
				found.Head, err = decode[Head](ctx, s, msg)
			}
			if errors.Is(err, bus.ErrNotFound) {
				continue
			}
			if !yield(found, err) || err != nil {
				return
			}
		}
	}
}

// EraseSession removes a head of ref's session, and every value of the session that was written
// before it. Later writes stay, so a session that has begun again is not harmed.
func (s *Store) EraseSession(ctx context.Context, ref events.Ref, head Head) error {
	s.ClearCache()
	return s.eraseUpTo(ctx, ref, head)
}

// ExpireSession is [Store.EraseSession] for retention. It first removes the prompts that the
// session has run, since only the head says that they have, and they would run again.
func (s *Store) ExpireSession(ctx context.Context, ref events.Ref, head Head) error {
	if err := s.RemovePassed(ctx, ref, head); err != nil {
		return err
	}
	// A worker that lost the race for the head has stored its copy of the turn after it, where no
	// erasure up to the head would reach. So the head is written once more.
	if head.Exists() && head.Last != "" {
		turn, err := s.bus.Sessions.Get(ctx, turnKey(ref, head.Last).subject())
		if err != nil && !errors.Is(err, bus.ErrNotFound) {
			return err
		}
		if turn.Seq > head.revision {
			_ = s.SaveHead(ctx, ref, &head) // The session may have gone on, and a full store must not stop retention.
		}
	}
	return s.eraseUpTo(ctx, ref, head)
}

func (s *Store) eraseUpTo(ctx context.Context, ref events.Ref, head Head) error {
	return s.bus.Sessions.Erase(ctx, ref, head.revision+1)
}

// Snapshot names a point in a session. Turns never change, so it copies none.
type Snapshot struct {
	Name string    `json:"name"`
	Time time.Time `json:"time"`
	Tip
}

func snapshotKey(ref events.Ref, name string) key {
	return sessionKey(ref, "snapshot."+naming.Token(name))
}

// SaveSnapshot stores a snapshot, in place of any of its name.
func (s *Store) SaveSnapshot(ctx context.Context, ref events.Ref, snapshot Snapshot) error {
	return put(ctx, s, snapshotKey(ref, snapshot.Name), snapshot)
}

// Snapshots returns those of ref's session, oldest first.
func (s *Store) Snapshots(ctx context.Context, ref events.Ref) ([]Snapshot, error) {
	return loadAll[Snapshot](ctx, s, snapshotKey(ref, ""))
}

func pendingStartKey(ref events.Ref) key { return sessionKey(ref, "order."+naming.Escape(ref.Run)) }

// SavePendingStart stores the run.started of a fork or a retry that is about to be queued. It is
// kept here, and not in the prompt, so that the right to publish prompts is no right to forge one.
func (s *Store) SavePendingStart(ctx context.Context, ref events.Ref, start events.RunStarted) error {
	return put(ctx, s, pendingStartKey(ref), start)
}

// PendingStart returns what [Store.SavePendingStart] stored for a run, or [bus.ErrNotFound].
func (s *Store) PendingStart(ctx context.Context, ref events.Ref) (events.RunStarted, error) {
	start, _, err := load[events.RunStarted](ctx, s, pendingStartKey(ref))
	return start, err
}

// RemovePendingStart removes it, once the run has started.
func (s *Store) RemovePendingStart(ctx context.Context, ref events.Ref) error {
	return s.bus.Streams.Purge(ctx, sessions.stream(), pendingStartKey(ref).subject(), 0)
}
