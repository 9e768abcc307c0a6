package kv

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

const turnCacheBytes = 32 << 20

// Turn is what one run added to its session. It never changes, and names the one
// before it. So a restore or a retry leaves each earlier run's view as it was.
type Turn struct {
	ID    string `json:"id"`
	After string `json:"after,omitempty"`
	// Replaces is an earlier turn that is left out from this one on.
	Replaces string `json:"replaces,omitempty"`

	Run     string        `json:"run"`
	Status  events.Status `json:"status"`
	Input   string        `json:"input"`
	Output  string        `json:"output"`
	Usage   events.Usage  `json:"usage"`
	Started time.Time     `json:"started"`
	Ended   time.Time     `json:"ended"`
	// Spec is the hash of the agent that the run pinned.
	Spec string `json:"spec"`

	Messages []events.Message `json:"messages"`
	// InView is how many of the session's latest messages no compaction has hidden.
	InView int `json:"in_view"`
	// Standing is the session as the run left it.
	Standing events.Standing `json:"standing"`
}

func turnKey(ref events.Ref, id string) key { return sessionKey(ref, "turn."+bus.Escape(id)) }

// SaveTurn stores a turn. Saving it again changes nothing.
func (s *Store) SaveTurn(ctx context.Context, ref events.Ref, turn Turn) error {
	return put(ctx, s, turnKey(ref, turn.ID), turn)
}

// Turn returns a turn of ref's session, or an empty one for the id "". The caller
// must not change what it refers to.
func (s *Store) Turn(ctx context.Context, ref events.Ref, id string) (Turn, error) {
	if id == "" {
		return Turn{}, nil
	}
	k := turnKey(ref, id)
	if turn, ok := s.turns.Get(k.name); ok {
		return turn, nil
	}
	turn, _, err := load[Turn](ctx, s, k)
	if errors.Is(err, bus.ErrNotFound) {
		return s.standIn(ctx, ref, id, fmt.Errorf("the session's turn %s: %w", id, err))
	}
	if err != nil {
		return Turn{}, fmt.Errorf("the session's turn %s: %w", id, err)
	}
	s.turns.Add(k.name, turn)
	return turn, nil
}

// Forget drops what the store has cached.
func (s *Store) Forget() { s.turns.Purge() }

// back calls visit with a turn and those before it, but for any that a later one
// replaces, until it returns false.
func (s *Store) back(ctx context.Context, ref events.Ref, id string, visit func(Turn) bool) error {
	for replaced := map[string]bool{}; id != ""; {
		turn, err := s.Turn(ctx, ref, id)
		if err != nil || !replaced[id] && !visit(turn) {
			return err
		}
		id, replaced[turn.Replaces] = turn.After, true
	}
	return nil
}

// Turns returns the session up to a turn, oldest first, each naming the one before it.
func (s *Store) Turns(ctx context.Context, ref events.Ref, last string) ([]Turn, error) {
	var turns []Turn
	err := s.back(ctx, ref, last, func(turn Turn) bool {
		turns = append(turns, turn)
		return true
	})
	slices.Reverse(turns)
	for i := range turns {
		if turns[i].After = ""; i > 0 {
			turns[i].After = turns[i-1].ID
		}
	}
	return turns, err
}

// View returns the session as a run that started so finds it. It reads only the
// turns that are in view, so its cost does not grow with the session.
func (s *Store) View(ctx context.Context, ref events.Ref, started events.RunStarted) (*events.View, error) {
	last, err := s.Turn(ctx, ref, started.After)
	if err != nil {
		return nil, err
	}
	view, due := &events.View{Standing: last.Standing}, last.InView
	var parts [][]events.Message
	err = s.back(ctx, ref, started.After, func(turn Turn) bool {
		if due -= len(turn.Messages); turn.ID != started.Replaces {
			parts, view.Hidden = append(parts, turn.Messages), max(-due, 0)
		}
		return due > 0
	})
	slices.Reverse(parts)
	view.Messages = slices.Concat(parts...)
	return view, err
}

// Found stores turns as a session that has none, or returns [bus.ErrConflict].
// The session has them all or none, since its head comes last.
func (s *Store) Found(ctx context.Context, ref events.Ref, turns []Turn) error {
	head, err := s.Head(ctx, ref)
	if err != nil {
		return err
	}
	if head.Active || head.Last != "" {
		return bus.ErrConflict
	}
	for _, turn := range turns {
		if err := s.SaveTurn(ctx, ref, turn); err != nil {
			return err
		}
		head.Tip = turn.Tip()
	}
	return s.SaveHead(ctx, ref, &head)
}

// Tip returns the point in its session just after the turn.
func (t Turn) Tip() Tip { return Tip{Last: t.ID, Turns: t.Standing.Turns} }
